"""Each family's prediction as one traceable function, from images or tokens to results.

The images of a batch have one size. Shapes are as in ``suppression``.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmunified.deploy.export.pixels import Pixels, as_vector, refuse
from mmunified.deploy.export.suppression import only_found, overlap_limit, survivors
from mmunified.deploy.tasks import Task
from mmunified.unit.tokeniser import Tokens
from mmunified.yolor.head import YOLORHead
from mmunified.yolor.task_heads import EmbeddingHead, ImageLabelHead

DETECTIONS = ("boxes", "scores", "labels")
_TASK_HEADS: dict[type, tuple[str, Callable]] = {
    ImageLabelHead: ("label_scores", torch.sigmoid),
    EmbeddingHead: ("embedding", torch.clone),
}


class Graph(nn.Module):
    """``results`` takes the ``inputs`` by name, and gives the ``outputs`` by name.

    Args:
        steps: The test pipeline's.
    """

    inputs: tuple[str, ...] = ("images", "score")
    outputs: tuple[str, ...] = DETECTIONS

    def __init__(self, model: Any, task: Task, steps: Sequence[Any]) -> None:
        super().__init__()
        self.model, self.task = model, task
        if task.image:
            self.pixels = Pixels(steps, model.data_preprocessor)

    def results(self, *args: Any, **inputs: Any) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.results(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)


def spell_out_layer_norms(model: nn.Module) -> None:
    """One-group norms are traced through a reshape, which OpenVINO's int8 computes wrongly."""
    for layer in model.modules():
        if type(layer) is nn.GroupNorm and layer.num_groups == 1 and layer.affine:
            layer.forward = partial(_layer_norm, layer)  # type: ignore[method-assign]


def _layer_norm(layer: nn.GroupNorm, x: Tensor) -> Tensor:
    axes, shape = tuple(range(1, x.dim())), (-1, *[1] * (x.dim() - 2))
    centred = x - x.mean(axes, keepdim=True)
    scaled = centred * (centred.square().mean(axes, keepdim=True) + layer.eps).rsqrt()
    return scaled * layer.weight.view(shape) + layer.bias.view(shape)


class EncoderGraph(Graph):
    inputs, outputs = ("images",), ("embedding",)

    def results(self, images: Tensor) -> dict[str, Tensor]:
        return {"embedding": self.model.embed(self.pixels(images)[0])}


class UniTGraph(Graph):
    def __init__(self, model: Any, task: Task, steps: Sequence[Any]) -> None:
        super().__init__(model, task, steps)
        if task.detects:
            self.outputs += ("attribute_scores",) * bool(model.tasks[task.name].head.num_attributes)
        else:
            self.inputs = ("images",) * task.image + Tokens._fields * bool(task.texts)
            self.outputs = ("answer", "label_scores")

    def results(
        self, images: Tensor | None = None, score: Tensor | None = None, **tokens: Tensor
    ) -> dict[str, Tensor]:
        x, before, _ = (None,) * 3 if images is None else self.pixels(images)
        found = self.model.outputs(self.task.name, x, Tokens(**tokens) if tokens else None)
        if not self.task.detects:
            return {"answer": found["labels"], "label_scores": found["scores"]}
        scores, boxes = found.pop("scores"), found.pop("bboxes") * before
        return only_found(scores * (scores > score).float(), boxes=boxes, **found)


class YOLORGraph(Graph):
    def __init__(self, model: Any, task: Task, steps: Sequence[Any]) -> None:
        super().__init__(model, task, steps)
        if [tuple(view) for view in model.test_cfg.get("views", [(1, False)])] != [(1, False)]:
            raise refuse("model.test_cfg.views", "export the model without test-time augmentation")
        if not isinstance(model.bbox_head, YOLORHead):
            raise refuse(f"a YOLOR with {type(model.bbox_head).__name__}", "use YOLORHead")
        for name, head in model.task_heads.items():
            if type(head) not in _TASK_HEADS or _TASK_HEADS[type(head)][0] in self.outputs:
                raise refuse(f"model.task_heads.{name}", "it may have one of each of our heads")
            self.outputs += (_TASK_HEADS[type(head)][0],)
        self.cfg = model.bbox_head.test_cfg
        self.overlap = overlap_limit(self.cfg["nms"])

    def candidates(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return self.model.bbox_head.candidates(*self.model.bbox_head(features))

    def results(self, images: Tensor, score: Tensor) -> dict[str, Tensor]:
        x, before, after = self.pixels(images)
        padded, left, top = self.model.padded(x)
        features = self.model.extract_feat(padded)
        boxes, scores = self.candidates(features)
        boxes = boxes - as_vector([left, top, left, top]).float()
        margins = torch.cat([boxes[..., 2:], after[:2] - boxes[..., :2]], dim=2)
        inside = (margins.amin(2, keepdim=True) > 0).float()
        threshold, limit = score.clamp(min=self.cfg["score_thr"]), self.cfg["max_per_img"]
        boxes, scores, labels, _ = survivors(boxes, scores * inside, threshold, self.overlap, limit)
        boxes = boxes.clamp(min=0).minimum(after) * (before / after)
        found = only_found(scores, boxes=boxes, labels=labels)
        for head in self.model.task_heads.values():
            name, finish = _TASK_HEADS[type(head)]
            found[name] = finish(head(features))
        return found
