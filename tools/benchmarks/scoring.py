"""The AP of results in the form that ``mmunified.load`` gives them."""

from collections.abc import Sequence
from pathlib import Path

import torch
from benchmarks.comparing import both

from mmunified.data import FolderDataset
from mmunified.engine import FastCocoMetric


class Truth:
    """The first ``count`` images of a split."""

    def __init__(self, source: Path, split: str, count: int | None = None) -> None:
        dataset = FolderDataset(str(source), split, test_mode=True)
        self.classes = list(dataset.metainfo["classes"])
        self.images = [dataset.get_data_info(index) for index in range(len(dataset))[:count]]
        self.paths = [image["img_path"] for image in self.images]

    def average_precision(self, results: Sequence[dict]) -> float:
        metric = FastCocoMetric(max_detections=300)
        metric.dataset_meta = {"classes": self.classes}
        for image, result in zip(self.images, results, strict=True):
            known = [one for one in result["detections"] if one["label"] in self.classes]
            found = {
                "bboxes": torch.tensor([one["box"] for one in known]),
                "scores": torch.tensor([one["score"] for one in known]),
                "labels": torch.tensor([self.classes.index(one["label"]) for one in known]),
            }
            metric.process({}, [{**image, "pred_instances": found}])
        return metric.compute_metrics(metric.results)["bbox_mAP"]

    def compare(self, theirs: Sequence[dict], ours: Sequence[dict]) -> str:
        return both("AP", self.average_precision(theirs), self.average_precision(ours))


def as_result(boxes: torch.Tensor, scores: torch.Tensor, names: Sequence[str]) -> dict:
    rows = zip(boxes.tolist(), scores.tolist(), names, strict=True)
    return {"detections": [dict(box=box, score=score, label=name) for box, score, name in rows]}
