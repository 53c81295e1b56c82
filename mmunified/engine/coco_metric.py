"""COCO box and mask AP, with pycocotools' numbers, computed by hotcoco."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hotcoco
import mmengine
import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log
from terminaltables import AsciiTable

from mmunified.engine.coco_masks import encoded_masks, mask_evaluation
from mmunified.errors import UserError, printable
from mmunified.ops.boxes import to_xywh

COCO_DETECTIONS = 100  # for each image and class
# Name, then the index of the IoU threshold and of the area range in COCO's precision array.
_SUMMARIES = (
    ("mAP", slice(None), 0),
    ("mAP_50", 0, 0),
    ("mAP_75", 5, 0),
    ("mAP_s", slice(None), 1),
    ("mAP_m", slice(None), 2),
    ("mAP_l", slice(None), 3),
)


def detections_for(objects: int) -> int:
    """How many boxes a model should return for an image: its objects, and half as many false."""
    return COCO_DETECTIONS if objects <= COCO_DETECTIONS else 100 * math.ceil(1.5 * objects / 100)


def _precision(evaluation: Any, max_detections: int) -> np.ndarray:
    """(IoU, recall, class, area)."""
    evaluation.params.max_dets = [max_detections]
    evaluation.evaluate()
    evaluation.accumulate()
    return np.asarray(evaluation.eval["precision"])[..., 0]


def _mean(precision: np.ndarray) -> float:
    """COCO marks entries without ground truth, and a mean of none, as -1."""
    known = precision[precision > -1]
    return float(known.mean()) if known.size else -1.0


def _warn(cause: str) -> None:
    print_log(f"AP cannot reach 1: an image has {cause}", "current", logging.WARNING)


@METRICS.register_module()
class FastCocoMetric(BaseMetric):
    """Scores boxes against each sample's ``instances``, which ``PackDetInputs`` must keep.

    The keys are ``CocoMetric``'s. Results per class are logged, and left in ``per_class``. Masks
    are scored too, if both the model and the data have them.

    Args:
        max_detections: The limit per image and class. By default it is COCO's 100, unless an
            image has more objects of one class than that: then every detection counts.
        outfile_prefix: Also writes the detections to ``PREFIX.bbox.json``, in COCO's result format.
    """

    default_prefix = "coco"

    def __init__(
        self, max_detections: int | None = None, outfile_prefix: str | None = None, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.max_detections, self.outfile_prefix = max_detections, outfile_prefix
        self.per_class: dict[str, dict] = {}

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if "instances" not in sample:
                raise UserError("FastCocoMetric needs 'instances' in PackDetInputs' meta_keys")
            instances, found = sample["instances"], sample["pred_instances"]
            boxes = to_xywh(np.array([one["bbox"] for one in instances]))
            facts = [
                (one["bbox_label"], one.get("area", w * h), one.get("ignore_flag", 0))
                for one, (w, h) in zip(instances, boxes[:, 2:], strict=True)
            ]
            truth = np.column_stack([boxes, np.reshape(facts, (-1, 3))])
            corners, *rest = (found[key].cpu().numpy() for key in ("bboxes", "scores", "labels"))
            detections = np.column_stack([to_xywh(corners), *rest])
            self.results.append((sample["img_id"], truth, detections, encoded_masks(sample)))

    def compute_metrics(self, results: list) -> dict[str, float]:
        results = sorted(results, key=lambda result: result[0])  # COCO breaks ties by image id
        image_ids, truths, detections, masks = zip(*results, strict=True)
        if self.outfile_prefix is not None:
            self._write(image_ids, detections)
        limit = self._limit(truths, detections)
        precision = _precision(self._box_evaluation(truths, detections), limit)

        classes = self.dataset_meta["classes"]
        labels = np.concatenate([truth[truth[:, 6] == 0, 4] for truth in truths])
        counts = np.bincount(labels.astype(int), minlength=len(classes))
        self.per_class = {
            name: {"boxes": int(counts[label])}
            | {key: _mean(precision[iou, :, label, 0]) for key, iou, _ in _SUMMARIES[:3]}
            for label, name in enumerate(classes)
        }
        print_log("\n" + printable(class_table(self.per_class)), "current")
        kinds = {"bbox": precision}
        if all(masks):
            evaluation = mask_evaluation(truths, detections, masks, len(classes))
            kinds["segm"] = _precision(evaluation, limit)
        return {
            f"{kind}_{key}": _mean(values[iou, :, :, area])
            for kind, values in kinds.items()
            for key, iou, area in _SUMMARIES
        }

    def _limit(self, truths: Sequence[np.ndarray], detections: Sequence[np.ndarray]) -> int:
        """How many detections count. Says so if a limit keeps a crowded image from AP 1."""
        objects, found = max(map(len, truths)), max(map(len, detections))
        alike = max(np.bincount(truth[:, 4].astype(int), minlength=1).max() for truth in truths)
        limit = self.max_detections or COCO_DETECTIONS
        if alike > limit and self.max_detections is None:
            limit = max(found, limit)
            print_log(f"An image has {alike} objects of one class: all detections count", "current")
        elif alike > limit:
            _warn(f"{alike} objects of one class, and the evaluator's max_detections is {limit}")
        if objects > max(found, COCO_DETECTIONS):
            _warn(
                f"{objects} objects, and the model gave no image more than {found} boxes (the "
                "limit is its test_cfg's max_per_img, or a UniT's number of queries)"
            )
        return limit

    def _box_evaluation(
        self, truths: Sequence[np.ndarray], detections: Sequence[np.ndarray]
    ) -> Any:
        # Images and classes are numbered from 1 here, whatever the data's own ids are.
        ids = np.arange(1, len(truths) + 1)
        classes = range(1, len(self.dataset_meta["classes"]) + 1)
        truth, found = np.concatenate(truths), np.concatenate(detections)
        ground = hotcoco.COCO.from_arrays(
            [{"id": i, "width": 0, "height": 0} for i in ids.tolist()],
            [{"id": i, "name": str(i)} for i in classes],
            np.repeat(ids, [len(one) for one in truths]),
            truth[:, 4].astype(np.int64) + 1,
            truth[:, :4],
            area=truth[:, 5],
            iscrowd=truth[:, 6].astype(bool),
        )
        found_in = np.repeat(ids, [len(one) for one in detections])
        table = np.column_stack([found_in, found[:, :5], found[:, 5] + 1])
        return hotcoco.COCOeval(ground, ground.load_res(table), "bbox")

    def _write(self, image_ids: Sequence[int], detections: Sequence[np.ndarray]) -> None:
        meta = self.dataset_meta
        category_ids = meta.get("category_ids", range(1, len(meta["classes"]) + 1))
        records = [
            {
                "image_id": image,
                "category_id": category_ids[int(label)],
                "bbox": box,
                "score": score,
            }
            for image, rows in zip(image_ids, detections, strict=True)
            for *box, score, label in rows.tolist()
        ]
        mmengine.dump(records, Path(f"{self.outfile_prefix}.bbox.json"))


def class_table(per_class: dict[str, dict]) -> str:
    """``FastCocoMetric.per_class`` as text."""
    rows = [
        [name, str(row["boxes"])]
        + [f"{row[key]:.3f}" if row[key] >= 0 else "-" for key, _, _ in _SUMMARIES[:3]]
        for name, row in per_class.items()
    ]
    return AsciiTable([["class", "boxes", "AP", "AP50", "AP75"], *rows]).table


def headline_name(key: str) -> str | None:
    """How a result is called in summaries, or None for a loss or a finer figure."""
    if key.startswith("coco/"):
        names = {"mAP": "AP", "mAP_50": "AP50", "mAP_75": "AP75", "coco/segm_mAP": "mask AP"}
        return names.get(key.removeprefix("coco/bbox_"))
    is_finer = key.endswith(("_s", "_m", "_l", "_75")) and "mAP" in key or "/accuracy_" in key
    return key if "/" in key and not is_finer else None


def headlines(metrics: dict[str, float]) -> dict[str, float]:
    """The main results, each by its ``headline_name``."""
    return {name: value for key, value in metrics.items() if (name := headline_name(key))}


def headline(metrics: dict[str, float]) -> str:
    """The same on one line."""
    return "  ".join(f"{name} {value:.3f}" for name, value in headlines(metrics).items())
