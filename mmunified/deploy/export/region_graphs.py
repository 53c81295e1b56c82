"""The graphs of the two-stage detectors. Each image has R proposals, some of which may be empty."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from mmcv.ops import RoIAlign
from mmdet.models import RPNHead
from torch import Tensor

from mmunified.deploy.export.graphs import Graph, YOLORGraph
from mmunified.deploy.export.pixels import refuse
from mmunified.deploy.export.suppression import only_found, overlap_limit, survivors
from mmunified.deploy.tasks import Task
from mmunified.ops.roi_pool import RoIMaxPool
from mmunified.rcnn import views
from mmunified.rcnn.detections import localise
from mmunified.rcnn.transforms import WithProposals
from mmunified.unified.yolor_multipath import SAME_PROPOSAL

_REPRODUCED = (
    *("score_thr", "nms", "max_per_img", "mask_thr_binary"),
    *("regress", "flip", "fractional_pooling", "localisations"),
)


def _make_traceable(roi_head: Any) -> None:
    if roi_head.with_mask:
        raise refuse("a mask head", "export a model that has only boxes")
    layers = roi_head.bbox_roi_extractor.roi_layers
    for level, layer in enumerate(layers):
        if isinstance(layer, RoIAlign) and layer.pool_mode == "avg":
            # mmcv's translation to ONNX is for opsets before 13.
            settings = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
            layers[level] = torchvision.ops.RoIAlign(*settings)
        elif getattr(layer, "rounding", None) != "fast_rcnn":
            kind = f"rounding={layer.rounding!r}" if isinstance(layer, RoIMaxPool) else layer
            raise refuse(f"RoI pooling with {kind}", "train with the default pooling, or RoIAlign")


def _score(
    roi_head: Any, features: Sequence[Tensor], owners: Tensor, boxes: Tensor
) -> tuple[Tensor, Tensor]:
    """``RegionRoIHead.score`` for the boxes, (N·R, 4), of the images ``owners``, (N·R, 1)."""
    rois = torch.cat([owners, boxes], dim=1).reshape(-1, 5)  # OpenVINO must be told the width.
    head, result = roi_head.bbox_head, roi_head._bbox_forward(features, rois)
    moved = head.bbox_coder.decode(boxes, result["bbox_pred"])
    return head.probabilities(result["cls_score"]), moved.reshape(boxes.shape[0], -1, 4)


def _owners(proposals: Tensor) -> Tensor:
    images, count = proposals.shape[:2]
    return torch.arange(images).float()[:, None].expand(images, count).reshape(-1, 1)


def _shortest_side(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(-1)


def _picked(values: Tensor, rows: Tensor) -> Tensor:
    """(N, R, C) from (N, P, C) and (N, R)."""
    starts = torch.arange(values.shape[0])[:, None] * values.shape[1]
    return values.flatten(0, 1)[starts + rows]


class RegionGraph(Graph):
    """Fast R-CNN and MultiPath, with their RPN."""

    def __init__(self, model: Any, task: Task, steps: Sequence[Any]) -> None:
        super().__init__(model, task, steps)
        self.cfg = model.test_cfg.rcnn
        for key, value in self.cfg.items():
            if value and key not in _REPRODUCED:
                raise refuse(f"model.test_cfg.rcnn.{key}", "set it to None with --cfg-options")
        for member in (model, *model.ensemble):
            _make_traceable(member.roi_head)
        self.overlap = overlap_limit(self.cfg["nms"])
        self.max_given = next((s.max_proposals for s in steps if type(s) is WithProposals), None)
        if "proposals" not in self.inputs:
            if not isinstance(model.rpn_head, RPNHead) or not model.rpn_head.use_sigmoid_cls:
                raise refuse("this rpn_head", "use mmdet's RPNHead, or --given-proposals")
            self.rpn_overlap = overlap_limit(model.test_cfg.rpn.nms)

    def results(
        self, images: Tensor, score: Tensor, proposals: Tensor | None = None
    ) -> dict[str, Tensor]:
        x, before, after = self.pixels(images)
        model, cfg, features = self.model, self.cfg, self.model.extract_feat(x)
        if proposals is None:
            proposals = self._proposed(features, after)
        else:
            proposals = (proposals[:, : self.max_given] * (after / before)).clamp(min=0)
            proposals = proposals.minimum(after)

        def look(member: Any, seen: Tensor) -> views.Scorer:
            own = features if member is model and seen is x else member.extract_feat(seen)
            scorer = partial(_score, member.roi_head, own, _owners(proposals))
            bins = member.roi_head.bbox_roi_extractor.roi_layers[0].output_size[0]
            return views.fractional(scorer, cfg.get("fractional_pooling", 1), bins)

        looks = [partial(look, member) for member in (model, *model.ensemble)]
        scorers = [one(x) for one in looks]
        scorers += [views.mirrored(one, x) for one in looks if cfg.get("flip")]
        regress = cfg.get("regress", model.roi_head.bbox_head.loss_bbox.loss_weight > 0)
        passes, flat = cfg.get("localisations", 1), proposals.flatten(0, 1)
        scores, boxes = localise(views.averaged(scorers), flat, after, passes, regress)
        counts = _shortest_side(flat).repeat(passes)[:, None].minimum(_shortest_side(boxes)) > 0
        scores, boxes = (
            torch.cat(list(one.reshape(passes, *proposals.shape[:2], *one.shape[1:])), dim=1)
            for one in (scores * counts.float(), boxes)
        )
        threshold, limit = score.clamp(min=cfg["score_thr"]), cfg["max_per_img"]
        boxes, scores, labels, _ = survivors(boxes, scores, threshold, self.overlap, limit)
        return only_found(scores, boxes=boxes * (before / after), labels=labels)

    def _proposed(self, features: Sequence[Tensor], limits: Tensor) -> Tensor:
        """``RPNHead.predict_by_feat``, (N, R, 4). In its NMS, each level is a class."""
        head, cfg = self.model.rpn_head, self.model.test_cfg.rpn
        logits, offsets = self.model._rpn_maps(features)
        anchors = head.prior_generator.grid_priors([x.shape[2:] for x in logits], device="cpu")
        images, most, levels = logits[0].shape[0], cfg.get("nms_pre", -1), len(logits)
        all_boxes, all_scores = [], []
        for level, priors in enumerate(anchors):
            scores = logits[level].permute(0, 2, 3, 1).reshape(images, -1).sigmoid()
            moves = offsets[level].permute(0, 2, 3, 1).reshape(-1, 4)
            boxes = head.bbox_coder.decode(priors.repeat(images, 1), moves).reshape(images, -1, 4)
            if most > 0:  # A small level has fewer than that.
                scores, rows = F.pad(scores, (0, most)).topk(most, dim=1)
                boxes = _picked(F.pad(boxes, (0, 0, 0, most)), rows)
            all_boxes.append(boxes.clamp(min=0).minimum(limits))
            all_scores.append(scores[..., None] * torch.eye(levels)[level])
        boxes, scores = torch.cat(all_boxes, dim=1), torch.cat(all_scores, dim=1)
        scores = scores * (_shortest_side(boxes) > cfg.get("min_bbox_size", -1)).float()[..., None]
        boxes, scores, *_ = survivors(
            boxes, scores, torch.zeros(1), self.rpn_overlap, cfg.max_per_img
        )
        return only_found(scores, boxes=boxes)["boxes"]


class GivenRegionGraph(RegionGraph):
    """The same for ``proposals``, (N, R, 4), in the images' own pixels."""

    inputs = ("images", "score", "proposals")


class YOLORMultiPathGraph(YOLORGraph):
    def __init__(self, model: Any, task: Task, steps: Sequence[Any]) -> None:
        super().__init__(model, task, steps)
        _make_traceable(model.roi_head)

    def candidates(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        model, (boxes, scores) = self.model, super().candidates(features)
        best, overlap = scores.amax(2, keepdim=True), overlap_limit(SAME_PROPOSAL)
        boxes, best, _, rows = survivors(boxes, best, torch.zeros(1), overlap, model.proposals)
        first = _picked(scores, rows) * (best > 0).float()[..., None]
        narrowed = model.roi_neck(features)
        second, moved = _score(model.roi_head, narrowed, _owners(boxes), boxes.flatten(0, 1))
        return moved.reshape_as(boxes), (first * second[:, :-1].reshape_as(first)).sqrt()
