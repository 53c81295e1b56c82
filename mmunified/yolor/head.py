"""YOLOR's detection head."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmdet.utils import InstanceList, OptConfigType, OptInstanceList, OptMultiConfig
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmunified.engine.class_layout import ClassLayout
from mmunified.errors import UserError, check_choice
from mmunified.implicit import ImplicitPointwise
from mmunified.implicit.knowledge import checked_settings
from mmunified.ops.boxes import best_after_nms
from mmunified.yolor.assigners import Targets, YOLORAssigner
from mmunified.yolor.priors import FIRST_CLASS, OBJECTNESS, Priors, decode, flatten, prior_table
from mmunified.yolor.variants import ANCHORS, Anchors

_TEST_CFG = {"score_thr": 0.001, "nms": {"type": "nms", "iou_threshold": 0.65}, "max_per_img": 300}
_REFINED_OUTPUTS = {"all": None, "size": (2, 3)}


def predictor_layouts(predictors: Any, others: int) -> dict[str, ClassLayout]:
    """The layers in a head's ``predictors`` that give ``others`` outputs and then the classes."""
    layouts = {}
    for level, predictor in enumerate(predictors):
        anchors = predictor.num_anchors
        layouts[f"predictors.{level}.conv"] = ClassLayout(anchors, others)
        if predictor.refine is not None and max(predictor.refined_outputs) >= others:
            copies = len(predictor.refine.value()) // len(predictor.refined_outputs)
            layouts[f"predictors.{level}.refine"] = ClassLayout(copies, others)
    return layouts


@MODELS.register_module()
class YOLORHead(BaseDenseHead):
    """One 1×1 convolution per level, with implicit knowledge before and after it.

    Args:
        num_classes: K.
        in_channels: The width of each level, of strides 8, 16, 32 and so on.
        anchors: Per level, (width, height) in input pixels. By default the published ones, which a
            checkpoint or ``AnchorFitHook`` may replace. Anchors given here always stay.
        align: Feature alignment: settings of ``ImplicitKnowledge`` and ``per_anchor``, or None.
        refine: Prediction refinement, likewise. ``outputs="size"`` refines only width and height.
        loss: A ``YOLORLoss``.
        train_cfg: ``assigner``, by default the published rule.
        test_cfg: ``score_thr``, ``nms`` and ``max_per_img``.
    """

    anchors: Tensor

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int],
        anchors: Anchors | None = None,
        align: OptConfigType = None,
        refine: OptConfigType = None,
        loss: OptConfigType = None,
        train_cfg: OptConfigType = None,
        test_cfg: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(init_cfg)
        self.num_classes = num_classes
        self.strides = [8 * 2**level for level in range(len(in_channels))]
        self.anchors_are_fixed = anchors is not None
        sizes = torch.tensor(anchors or ANCHORS.get(len(in_channels), ()), dtype=torch.float32)
        if sizes.shape[::2] != (len(in_channels), 2):
            raise UserError(f"Set anchors to {len(in_channels)} lists of (width, height) pairs")
        self.register_buffer("anchors", sizes)
        self.num_anchors = sizes.shape[1]

        refine = checked_settings("refine", refine)
        outputs = refine.pop("outputs", "all") if refine else "all"
        check_choice("outputs", outputs, _REFINED_OUTPUTS)
        width = self.num_anchors * (FIRST_CLASS + num_classes)
        self.predictors = nn.ModuleList(
            ImplicitPointwise(
                channels, width, align, refine, self.num_anchors, _REFINED_OUTPUTS[outputs]
            )
            for channels in in_channels
        )
        self._start_from_priors()

        self.train_cfg, self.test_cfg = train_cfg, {**_TEST_CFG, **(test_cfg or {})}
        self.criterion = MODELS.build(loss or {"type": "YOLORLoss"})
        self.assigner = TASK_UTILS.build(
            (train_cfg or {}).get("assigner", {"type": "YOLORAssigner"})
        )
        if not isinstance(self.assigner, YOLORAssigner):
            raise UserError("YOLORHead's assigner must be YOLORAssigner or YOLORSimOTAAssigner")

    @torch.no_grad()
    def _start_from_priors(self) -> None:
        """Biases that expect 8 objects in a 640-pixel image, and no favourite class."""
        for predictor, stride in zip(self.predictors, self.strides, strict=True):
            bias = predictor.get_parameter("conv.bias").view(self.num_anchors, -1)
            bias[:, OBJECTNESS] += math.log(8 / (640 / stride) ** 2)
            bias[:, FIRST_CLASS:] += math.log(0.6 / (self.num_classes - 0.99))

    def class_layouts(self) -> dict[str, ClassLayout]:
        """For ``FineTuneHook``."""
        return predictor_layouts(self.predictors, FIRST_CLASS)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        if self.anchors_are_fixed:
            state_dict[f"{prefix}anchors"] = self.anchors
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor]]:
        """The raw maps, (N, A·(5+K), H, W) each, in float32: bf16 would quantise the boxes."""
        with torch.autocast(self.anchors.device.type, enabled=False):
            pairs = zip(self.predictors, features, strict=True)
            return ([predictor(x.to(self.anchors.dtype)) for predictor, x in pairs],)

    def loss_by_feat(
        self,
        maps: Sequence[Tensor],
        batch_gt_instances: InstanceList,
        batch_img_metas: list[dict] | None = None,
        batch_gt_instances_ignore: OptInstanceList = None,
    ) -> dict[str, Tensor]:
        """The loss terms. As published, there is no ignore region."""
        with torch.autocast(self.anchors.device.type, enabled=False):
            predictions = flatten(maps, self.num_anchors)
            priors = Priors.of(maps, self.anchors, self.strides)
            targets = Targets.of(batch_gt_instances)
            box, prior = self.assigner.assign(predictions, priors, targets)
            return self.criterion(predictions, priors, targets, box, prior)

    def candidates(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Every prior's box, (N, P, 4) as corners in input pixels, and scores, (N, P, K)."""
        predictions = flatten(maps, self.num_anchors)
        boxes = decode(predictions, prior_table(maps, self.anchors, self.strides))
        scores = predictions[..., OBJECTNESS:].sigmoid()
        return bbox_cxcywh_to_xyxy(boxes), scores[..., :1] * scores[..., 1:]

    def select(
        self, boxes: Tensor, scores: Tensor, meta: dict, rescale: bool, cfg: OptConfigType = None
    ) -> InstanceData:
        """One image's detections among its candidates, clipped to the image."""
        cfg = {**self.test_cfg, **(cfg or {})}
        height, width = meta["img_shape"][:2]
        limits = boxes.new_tensor([width, height] * 2)
        inside = ((boxes[:, 2:] > 0) & (boxes[:, :2] < limits[:2])).all(1, keepdim=True)
        # A box that the caller will drop cannot suppress one that it keeps.
        lowest = max(cfg["score_thr"], 0.99 * meta.get("lowest_score", 0))
        rows, labels, scores = best_after_nms(
            boxes, scores * inside, lowest, cfg["nms"], cfg["max_per_img"]
        )
        boxes = boxes[rows].clamp(min=0).minimum(limits)
        if rescale:
            boxes = boxes / boxes.new_tensor(meta["scale_factor"]).repeat(2)
        return InstanceData(bboxes=boxes, scores=scores, labels=labels)

    def predict_by_feat(
        self,
        maps: Sequence[Tensor],
        batch_img_metas: list[dict],
        cfg: OptConfigType = None,
        rescale: bool = False,
    ) -> InstanceList:
        return [
            self.select(boxes, scores, meta, rescale, cfg)
            for boxes, scores, meta in zip(*self.candidates(maps), batch_img_metas, strict=True)
        ]
