"""Carries proposals through any transforms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor
from mmdet.utils import ConfigType
from mmengine.dataset import Compose

_TRUTH = ("gt_bboxes", "gt_bboxes_labels", "gt_ignore_flags")


@TRANSFORMS.register_module()
class WithProposals(BaseTransform):
    """Runs transforms once, with any ``proposals`` riding as more ground-truth boxes.

    So they follow whatever moves, crops or drops a box. A sample without proposals passes through
    the transforms as it is.

    ``proposals`` come as ``bboxes``, with optional ``scores`` and ``masks``, and leave as
    ``proposals``, ``proposals_scores`` and ``proposal_masks``. Masks stay as they were.

    Args:
        transforms: Such as mmdet's ``Resize``, ``RandomFlip`` and ``RandomCrop``.
        max_proposals: Only this many of the first are used.
    """

    def __init__(self, transforms: Sequence[ConfigType], max_proposals: int | None = None) -> None:
        self.transforms, self.max_proposals = Compose(transforms), max_proposals

    def transform(self, results: dict) -> dict | None:
        given = results.pop("proposals", None)
        if given is None:
            return self.transforms(results)
        had_truth = "gt_bboxes" in results
        _append(results, np.asarray(given["bboxes"], np.float32)[: self.max_proposals])
        moved = self.transforms(results)
        if moved is None:
            return None
        boxes, rows = _take_back(moved)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        moved["proposals"], rows = boxes[has_area], rows[has_area]
        scores = given.get("scores", np.zeros(len(given["bboxes"])))
        moved["proposals_scores"] = np.asarray(scores, np.float32)[rows]
        if "masks" in given:
            moved["proposal_masks"] = [given["masks"][row] for row in rows]
        return moved if had_truth else {k: v for k, v in moved.items() if k not in _TRUTH}


def _append(results: dict, proposals: np.ndarray) -> None:
    """Proposal i gets the label −1 − i."""
    truth = results.get("gt_bboxes", np.zeros((0, 4), np.float32))
    truth = truth if isinstance(truth, np.ndarray) else truth.numpy()
    results["gt_bboxes"] = HorizontalBoxes(np.concatenate([truth, proposals.reshape(-1, 4)]))
    added = -1 - np.arange(len(proposals)), np.zeros(len(proposals), bool)
    for key, values in zip(_TRUTH[1:], added, strict=True):
        results[key] = np.concatenate(
            [results.get(key, np.zeros(len(truth), values.dtype)), values]
        )
    if "gt_masks" in results:
        results["gt_masks"] = _LeadingMasks(results["gt_masks"])


def _take_back(results: dict) -> tuple[np.ndarray, np.ndarray]:
    """The proposals that are left, and the row that each had."""
    labels, boxes = results["gt_bboxes_labels"], get_box_tensor(results["gt_bboxes"]).numpy()
    for key in _TRUTH:
        results[key] = results[key][labels >= 0]
    if "gt_masks" in results:
        results["gt_masks"] = results["gt_masks"].masks
    return boxes[labels < 0], -1 - labels[labels < 0]


class _LeadingMasks:
    """Masks that only the first boxes have. Blank ones for the proposals would take gigabytes."""

    def __init__(self, masks: Any) -> None:
        self.masks = masks

    def __getitem__(self, rows: np.ndarray) -> "_LeadingMasks":
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return _LeadingMasks(self.masks[rows[rows < len(self.masks)]])

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.masks, name)
        return lambda *args, **options: _LeadingMasks(method(*args, **options))
