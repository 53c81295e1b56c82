"""NMS over a batch, with results of a fixed length.

Shapes: N images, P candidates, K classes, D detections. A score of 0 marks an empty place.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmunified.deploy.export.pixels import refuse


class _OnnxSuppression(torch.autograd.Function):
    """ONNX's NonMaxSuppression: the (image, class, row) of each survivor, (M, 3)."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, *settings: Tensor) -> Tensor:
        return torch.zeros(2, 3, dtype=torch.long)  # It is only traced, which needs no values.

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)


def overlap_limit(nms: Mapping) -> float:
    """The IoU threshold of mmcv's settings, if they are those of plain per-class NMS."""
    plain = {"type": "nms", "class_agnostic": False, "offset": 0}
    for key in nms.keys() - {"iou_threshold", "split_thr"}:
        if key not in plain or nms[key] != plain[key]:
            raise refuse(f"NMS with {key}={nms[key]!r}", "use plain NMS, with --cfg-options")
    return nms["iou_threshold"]


def survivors(
    boxes: Tensor, scores: Tensor, threshold: Tensor, overlap: float, limit: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """``ops.boxes.best_after_nms`` for each image.

    Args:
        boxes: (N, P, 4), or (N, P, K, 4) if each class has its own.
        scores: (N, P, K).
        threshold: (1,).

    Returns:
        Boxes, (N, D, 4), and scores, labels and rows, (N, D), best first.
    """
    images, count, classes = scores.shape
    by_class = scores.transpose(1, 2)
    settings = torch.tensor([limit]), torch.tensor([float(overlap)]), threshold
    if boxes.dim() == 4:  # Each class is then an image of its own.
        boxes = boxes.transpose(1, 2).reshape(-1, count, 4)
        kept = _OnnxSuppression.apply(boxes, by_class.reshape(-1, 1, count), *settings)
        owner, row = kept[:, 0], kept[:, 2]
        image = torch.div(owner, classes, rounding_mode="trunc")
        label = owner - image * classes
    else:
        kept = _OnnxSuppression.apply(boxes, by_class, *settings)
        owner = image = kept[:, 0]
        label, row = kept[:, 1], kept[:, 2]
    kept_scores = by_class.reshape(-1)[(image * classes + label) * count + row]
    own = kept_scores * (image == torch.arange(images)[:, None]).float()  # (N, M)
    best, places = F.pad(own, (0, limit)).topk(limit, dim=1)
    owner, label, row = (F.pad(x, (0, limit))[places] for x in (owner, label, row))
    return boxes.reshape(-1, 4)[owner * count + row], best, label, row


def only_found(scores: Tensor, **others: Tensor) -> dict[str, Tensor]:
    """The scores, (N, D), and their other results, with zeros in the empty places."""
    found = {"scores": scores}
    for name, values in others.items():
        is_found = (scores > 0).to(values.dtype)
        found[name] = values * (is_found[..., None] if values.dim() == 3 else is_found)
    return found
