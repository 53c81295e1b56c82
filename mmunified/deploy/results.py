"""A model's data sample as the plain values that users get."""

from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any

from mmdet.models import FCNMaskHead
from mmengine.structures import BaseDataElement, InstanceData
from torch import Tensor, nn

from mmunified.deploy.tasks import Task
from mmunified.ops import masks

_ATTRIBUTES = 3  # of each object


def describe(sample: BaseDataElement, task: Task, threshold: float) -> dict[str, Any]:
    """``detections``, which may be empty, and what else the sample has.

    | In the sample | In the result |
    |---|---|
    | ``pred_instances``: ``bboxes``, ``scores``, ``labels`` | ``box``, ``score``, ``label`` |
    | ``pred_instances.masks``, (D, H, W) or run lengths | ``mask`` |
    | ``pred_instances.attribute_scores``, (D, A) | ``attributes``, the best three |
    | ``pred_label``, an index | ``answer`` |
    | ``pred_scores`` or ``pred_label_scores``, (K,) | ``labels`` |
    | ``pred_embedding``, (C,) | ``embedding`` |
    """
    result: dict[str, Any] = {"detections": []}
    if "pred_instances" in sample:
        result["detections"] = _detections(sample.pred_instances, task, threshold)
    if "pred_label" in sample:
        result["answer"] = task.classes[sample.pred_label]
    if (scores := sample.get("pred_scores", sample.get("pred_label_scores"))) is not None:
        ranked = _ranked(task.classes, scores.tolist())
        result["labels"] = [one for one in ranked if one["score"] >= threshold]
    if "pred_embedding" in sample:
        result["embedding"] = sample.pred_embedding.tolist()
    return result


def encode_masks_in_turn(model: nn.Module) -> None:
    """Has RoI mask heads give run lengths. mmdet's would hold every mask at the image's size."""
    for head in model.modules():
        if isinstance(head, FCNMaskHead):
            head._predict_by_feat_single = MethodType(_pasted_in_turn, head)


def _pasted_in_turn(
    head: FCNMaskHead, mask_preds: Tensor, bboxes: Tensor, labels: Tensor, **settings: Any
) -> list[dict]:
    # The pieces are views, as the head rescales the boxes in place.
    pieces = zip(mask_preds.split(1), bboxes.split(1), labels.split(1), strict=True)
    paste = type(head)._predict_by_feat_single
    return [_encoded(paste(head, *piece, **settings)[0]) for piece in pieces]


def _encoded(mask: Tensor) -> dict:
    return masks.encode(mask.cpu().numpy())


def _ranked(names: Sequence[str], scores: Iterable[float]) -> list[dict]:
    pairs = sorted(zip(names, scores, strict=True), key=lambda pair: -pair[1])
    return [{"label": name, "score": score} for name, score in pairs]


def _detections(found: InstanceData, task: Task, threshold: float) -> list[dict]:
    rows = zip(found.labels.tolist(), found.scores.tolist(), found.bboxes.tolist(), strict=True)
    detections, has_masks = [], "masks" in found  # Each such test lists the fields anew.
    has_attributes = "attribute_scores" in found and task.attributes
    for index, (label, score, box) in enumerate(rows):
        if score >= threshold:
            detections.append({"label": task.classes[label], "score": score, "box": box})
            if has_masks:
                mask = found.masks[index]
                detections[-1]["mask"] = mask if isinstance(mask, dict) else _encoded(mask)
            if has_attributes:
                ranked = _ranked(task.attributes, found.attribute_scores[index].tolist())
                detections[-1]["attributes"] = ranked[:_ATTRIBUTES]
    return sorted(detections, key=lambda one: -one["score"])
