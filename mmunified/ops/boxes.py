"""Box arithmetic that neither mmdet nor torchvision computes the same way."""

import math

import numpy as np
import torch
from mmcv.ops import batched_nms
from torch import Tensor

_EPS = 1e-9


def to_xywh(corners: np.ndarray) -> np.ndarray:
    """COCO's x, y, width and height, (N, 4) float64, from x1, y1, x2, y2."""
    corners = corners.astype(np.float64).reshape(-1, 4)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    half = boxes[..., 2:] / 2
    return boxes[..., :2] - half, boxes[..., :2] + half


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def paired_iou(boxes: Tensor, targets: Tensor) -> Tensor:
    """IoU of paired float32 boxes, (..., 4), given as centre and size."""
    (low, high), (target_low, target_high) = _corners(boxes), _corners(targets)
    shared = _area((high.minimum(target_high) - low.maximum(target_low)).clamp(min=0))
    return shared / (_area(boxes[..., 2:]) + _area(targets[..., 2:]) - shared + _EPS)


def paired_ciou(boxes: Tensor, targets: Tensor) -> Tensor:
    """Complete IoU of the same. Unlike mmdet's, the aspect term also acts below IoU 0.5."""
    iou = paired_iou(boxes, targets)
    (low, high), (target_low, target_high) = _corners(boxes), _corners(targets)
    diagonal = (high.maximum(target_high) - low.minimum(target_low)).square().sum(-1)
    distance = (boxes[..., :2] - targets[..., :2]).square().sum(-1)
    angle, target_angle = (torch.atan(b[..., 2] / (b[..., 3] + _EPS)) for b in (boxes, targets))
    aspect = (2 / math.pi * (target_angle - angle)).square()
    weight = (aspect / (1 - iou + aspect + _EPS)).detach()
    return iou - distance / (diagonal + _EPS) - weight * aspect


def best_after_nms(
    boxes: Tensor, scores: Tensor, threshold: float, nms: dict, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The best survivors of per-class NMS among all (box, class) pairs over ``threshold``.

    A pair can only be suppressed by a better one, so NMS runs on the best few, and on more only if
    too few survive. The result is that of NMS on all pairs.

    Args:
        boxes: Corners, (P, 4), or (P, K, 4) if each class has its own.
        scores: (P, K).
        threshold: Pairs must score above it.
        nms: Settings of ``mmcv.ops.batched_nms``.
        limit: The most detections to return.

    Returns:
        Each detection's row, label and score, (D,) each, by falling score.
    """
    classes, scores = scores.shape[1], scores.flatten()
    passing = (scores > threshold).nonzero()[:, 0]
    candidates = scores[passing]
    if not len(candidates):
        return passing, passing, candidates
    boxes = boxes.reshape(len(boxes), -1, 4).expand(-1, classes, -1)
    # Soft NMS lowers scores, so there a later pair can overtake an earlier one.
    count = 4 * limit if nms.get("type", "nms") == "nms" else len(candidates)
    while True:
        best_scores, best = candidates.topk(min(count, len(candidates)))
        rows, labels = passing[best] // classes, passing[best] % classes
        detections, kept = batched_nms(boxes[rows, labels], best_scores, labels, nms)
        if len(kept) >= limit or count >= len(candidates):
            return rows[kept[:limit]], labels[kept[:limit]], detections[:limit, 4]
        count *= 4
