"""A model's data sample as the plain values that users get."""

from collections.abc import Sequence
from typing import Any

from mmengine.structures import BaseDataElement, InstanceData

from mmunified.ops import masks


def describe(sample: BaseDataElement, classes: Sequence[str], threshold: float) -> dict[str, Any]:
    """``detections``, which may be empty, and what else the sample has.

    | In the sample | In the result |
    |---|---|
    | ``pred_instances``: ``bboxes``, ``scores``, ``labels`` | ``box``, ``score``, ``label`` |
    | ``pred_instances.masks``, (D, H, W) | ``mask`` |
    | ``pred_instances.attributes``, a list of D plain values | ``attributes`` |
    | ``pred_answer``, a plain value | ``answer`` |
    | ``pred_label_scores``, (K,) | ``labels`` |
    | ``pred_embedding``, (C,) | ``embedding`` |
    """
    result: dict[str, Any] = {"detections": []}
    if "pred_instances" in sample:
        result["detections"] = _detections(sample.pred_instances, classes, threshold)
    if "pred_answer" in sample:
        result["answer"] = sample.pred_answer
    if "pred_label_scores" in sample:
        scored = zip(classes, sample.pred_label_scores.tolist(), strict=True)
        result["labels"] = [
            {"label": label, "score": score}
            for label, score in sorted(scored, key=lambda pair: -pair[1])
            if score >= threshold
        ]
    if "pred_embedding" in sample:
        result["embedding"] = sample.pred_embedding.tolist()
    return result


def _detections(found: InstanceData, classes: Sequence[str], threshold: float) -> list[dict]:
    rows = zip(found.labels.tolist(), found.scores.tolist(), found.bboxes.tolist(), strict=True)
    detections = []
    for index, (label, score, box) in enumerate(rows):
        if score >= threshold:
            detections.append({"label": classes[label], "score": score, "box": box})
            if "masks" in found:
                detections[-1]["mask"] = masks.encode(found.masks[index].cpu().numpy())
            if "attributes" in found:
                detections[-1]["attributes"] = found.attributes[index]
    return sorted(detections, key=lambda one: -one["score"])
