"""`mmunified export --int8`: calibration on the user's images, and what it costs there."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmunified.cpc.folder import ImageFolder
from mmunified.data import read_data
from mmunified.data.files import fold
from mmunified.data.images import read_image
from mmunified.deploy.export import checking, openvino_format
from mmunified.deploy.export.exporter import Case, Exporter
from mmunified.deploy.export.formats import Arrays
from mmunified.workflows.evaluate import evaluate

CALIBRATED_ON, SCORED_ON, COMPARED_ON = 200, 500, 16  # images, at most


def spread(folder: ImageFolder, split: str, count: int) -> list[Path]:
    """Up to ``count`` images from all over a split."""
    pictures = folder.split(split)
    rows = np.linspace(0, len(pictures) - 1, min(count, len(pictures)), dtype=int)
    return [pictures[row].path for row in rows]


@dataclass
class _Calibration:
    paths: list[Path]
    names: Sequence[str]

    def __iter__(self) -> Iterator[Arrays]:
        for path in self.paths:
            inputs = {"images": read_image(path)[None], "score": np.ones(1, np.float32)}
            yield {name: inputs[name] for name in self.names}


class Quantiser:
    """With boxes of the model's classes, AP decides. Otherwise agreement with PyTorch does.

    Args:
        exporter: One that still has its model.
        blank: Its case with no detections.
    """

    def __init__(
        self, exporter: Exporter, folder: ImageFolder, blank: Case, max_loss: float
    ) -> None:
        self.exporter, self.folder, self.max_loss = exporter, folder, max_loss
        self.cases = [blank] * exporter.task.detects
        self.labels = read_data(folder.source) if folder.has_boxes else None
        known = set(map(fold, exporter.task.classes if exporter.task.detects else ()))
        if not self.labels or not known >= set(map(fold, self.labels.classes)):
            self.labels = None
            images = [read_image(path) for path in spread(folder, "val", COMPARED_ON)]
            self.cases.append(exporter.case(f"{len(images)} of your images", images, lowest=0.1))

    def write(self, source: Path, path: Path, result: dict) -> None:
        """Adds to the ``checks`` and ``notes`` of ``result``, and its ``AP``."""
        paths = spread(self.folder, "train", CALIBRATED_ON)
        openvino_format.quantise(
            source, path, _Calibration(paths, self.exporter.inputs), len(paths)
        )
        for check in self.exporter.check(path, self.cases, checking.INT8):
            result["checks"].append({**check, "case": f"{check['case']}, in int8"})
        if not self.labels:
            if self.exporter.task.detects:
                result["notes"].append("AP is unknown: the data has no boxes of just these classes")
            return
        before, after = self._ap(source), self._ap(path)
        if not before - after <= self.max_loss:
            raise checking.Mismatch(
                f"int8 lowers the validation AP from {before:.3f} to {after:.3f}. Leave out "
                "--int8, or allow that with --max-loss"
            )
        result["AP"] = {"float32": before, "int8": after}

    def _ap(self, export: Path) -> float:
        assert self.labels
        split = "val" if "val" in self.labels.splits else "all"
        count = len(self.labels.split(split))
        limit = {"test_dataloader.dataset.indices": SCORED_ON} if count > SCORED_ON else None
        with tempfile.TemporaryDirectory() as report:
            found = evaluate(export, self.folder.source, split, cfg_options=limit, out=report)
        return found["metrics"]["coco/bbox_mAP"]
