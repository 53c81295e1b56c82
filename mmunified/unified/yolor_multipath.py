"""YOLOR's detections as the proposals of a MultiPath second stage."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmdet.utils import ConfigType
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmunified.ops.boxes import best_after_nms
from mmunified.yolor import YOLOR

SAME_PROPOSAL = {"type": "nms", "iou_threshold": 0.8}


@MODELS.register_module()
class YOLORMultiPath(YOLOR):
    """Both stages read one backbone and neck, and are trained together.

    A detection's score is the geometric mean of the two stages' scores for its class. Its box is
    the second stage's, which must be the same for all classes.

    Args:
        roi_head: A ``RegionRoIHead``, with its ``train_cfg``.
        roi_channels: The neck's maps are narrowed to this width before pooling.
        proposals: How many of each image's best boxes the second stage looks at.
        settings: Those of ``YOLOR``.
    """

    def __init__(
        self, roi_head: ConfigType, roi_channels: int = 64, proposals: int = 150, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.proposals = proposals
        narrowing = {"out_channels": roi_channels, "kernel_size": 1, "norm_cfg": {"type": "BN"}}
        self.roi_neck: nn.Module = MODELS.build(
            {"type": "ChannelMapper", "in_channels": list(self.widths), **narrowing}
        )
        levels = {"featmap_strides": self.bbox_head.strides, "in_channels": roi_channels}
        classes = {"num_classes": self.bbox_head.num_classes, "reg_class_agnostic": True}
        parts = {
            "bbox_roi_extractor": {**levels, **roi_head["bbox_roi_extractor"]},
            "bbox_head": {**roi_head["bbox_head"], **classes},
        }
        self.roi_head = MODELS.build({**roi_head, **parts})
        self.to(memory_format=torch.channels_last)

    def _best(self, boxes: Tensor, scores: Tensor) -> Tensor:
        """The rows of one image's proposals among its candidates."""
        best = scores.amax(1, keepdim=True)
        return best_after_nms(boxes, best, 0, SAME_PROPOSAL, self.proposals)[0]

    def _losses(self, features: Sequence[Tensor], samples: SampleList) -> dict[str, Tensor]:
        (maps,) = self.bbox_head(features)
        losses = self.bbox_head.loss_by_feat(maps, [sample.gt_instances for sample in samples])
        with torch.no_grad():
            proposals = [
                InstanceData(bboxes=boxes[self._best(boxes, scores)])
                for boxes, scores in zip(*self.bbox_head.candidates(maps), strict=True)
            ]
        second = self.roi_head.loss(self.roi_neck(features), proposals, samples)
        return losses | {f"roi_{name}": value for name, value in second.items()}

    def _refined(
        self, features: Sequence[Tensor], first_boxes: Tensor, first_scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        narrowed = self.roi_neck(features)
        boxes, scores = first_boxes.clone(), torch.zeros_like(first_scores)
        for image in range(len(boxes)):
            rows = self._best(first_boxes[image], first_scores[image])
            own = [x[image, None] for x in narrowed]
            probabilities, moved = self.roi_head.score(own, first_boxes[image, rows])
            boxes[image, rows] = moved[:, 0]
            scores[image, rows] = (first_scores[image, rows] * probabilities[:, :-1]).sqrt()
        return boxes, scores
