"""Whether an export gives what its checkpoint gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from torch import Tensor

from mmunified.errors import UserError

_WHOLE_IMAGE = ("pred_scores", "pred_label_scores", "pred_embedding")


class Tolerance(NamedTuple):
    """
    Attributes:
        score, relative: A score may differ by the first, and that share of itself.
        box: A corner may differ by this share of the box's longer side.
        share: Of the detections, this many need a twin. Rounding can tip NMS or a pooling grid.
    """

    score: float
    relative: float
    box: float
    share: float


FLOAT32 = Tolerance(score=1e-5, relative=0.01, box=0.01, share=0.9)
INT8 = Tolerance(score=0.1, relative=0.1, box=0.15, share=0.8)


class Mismatch(UserError):
    def __init__(self, difference: str) -> None:
        super().__init__(f"The export differs from PyTorch, and was not kept: {difference}")


def compare(
    wanted: Sequence[Any], found: Sequence[Any], tolerance: Tolerance, case: str, lowest: float
) -> dict[str, int]:
    """Raises ``Mismatch``, or returns how many ``detections`` were compared and ``matched``.

    Args:
        wanted, found: The data samples of PyTorch and of the export.
        lowest: The threshold that both were cut at.
    """
    twins = []
    for one, other in zip(wanted, found, strict=True):
        for name in filter(one.__contains__, _WHOLE_IMAGE):
            _compare_vectors(name, one.get(name).float(), other.get(name), tolerance, case)
        if "pred_instances" in one:
            pair = one.pred_instances, other.pred_instances
            twins += [_have_twins(*order, tolerance, lowest) for order in (pair, pair[::-1])]
            _compare_best(*pair, tolerance, lowest, case)
    every, of_pytorch = (torch.cat([torch.zeros(0), *part]) for part in (twins, twins[::2]))
    one_tipped = 2 if len(every) >= 8 else 0  # It lacks a twin on both sides.
    if every.sum() + one_tipped < tolerance.share * len(every):
        raise Mismatch(f"{case}, only {int(every.sum())} of their {len(every)} detections agree")
    return {"detections": len(of_pytorch), "matched": int(of_pytorch.sum())}


def _slack(scores: Any, tolerance: Tolerance) -> Any:
    return tolerance.score + tolerance.relative * scores


def _compare_vectors(
    name: str, wanted: Tensor, found: Tensor, tolerance: Tolerance, case: str
) -> None:
    if name == "pred_embedding":
        agrees = (found - wanted).norm() <= tolerance.relative * wanted.norm()
    else:
        agrees = ((found - wanted).abs() <= _slack(wanted, tolerance)).all()
    if not agrees:
        gap = float((found - wanted).abs().max())
        raise Mismatch(f"{case}, its {name.removeprefix('pred_')} is off by {gap:.3g}")


def _compare_best(
    wanted: InstanceData, found: InstanceData, tolerance: Tolerance, lowest: float, case: str
) -> None:
    """This still tests a model whose scores are all too close to have twins."""
    best, other = (float(F.pad(x.scores, (0, 1), value=lowest).max()) for x in (wanted, found))
    if not abs(best - other) <= 10 * _slack(best, tolerance):
        raise Mismatch(f"{case}, its best score is {other:.4f}, not {best:.4f}")


def _have_twins(
    own: InstanceData, other: InstanceData, tolerance: Tolerance, lowest: float
) -> Tensor:
    """For each detection that is clear of the last place, whether ``other`` has one like it."""
    if len(own) == len(other) > 0:  # Both may have been cut at the most that the model gives.
        lowest = max(lowest, float(other.scores.min()))
    rows = (~(own.scores <= lowest + _slack(lowest, tolerance))).nonzero()[:, 0]  # NaN stays.
    boxes, scores = own.bboxes[rows, None], own.scores[rows, None]
    sides = (boxes[..., 2:] - boxes[..., :2]).amax(2).clamp(min=4)
    alike = (boxes - other.bboxes).abs().amax(2) <= tolerance.box * sides
    alike &= own.labels[rows, None] == other.labels
    alike &= (scores - other.scores).abs() <= _slack(scores, tolerance)
    if "attribute_scores" in own:
        gaps = torch.cdist(own.attribute_scores[rows], other.attribute_scores, p=1)
        alike &= gaps <= _slack(1, tolerance)
    return alike.any(1).float()
