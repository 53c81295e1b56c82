"""Fast R-CNN's box head. R is the number of RoIs and K of classes; class K is the background."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import BBoxHead
from mmdet.models.task_modules import SamplingResult
from mmdet.registry import MODELS
from mmdet.utils import ConfigType, OptMultiConfig
from torch import Tensor, nn

from mmunified.engine.class_layout import ClassLayout
from mmunified.engine.timm_backbone import FROM_HUB
from mmunified.errors import UserError
from mmunified.rcnn.vgg import imagenet_weights


class Tower(nn.Module):
    """fc6 and fc7, over a block that is flattened as channel, row, column."""

    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.fc6, self.fc7 = nn.Linear(inputs, width), nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.dropout(self.fc6(x.flatten(1)).relu())
        return self.dropout(self.fc7(x).relu())


class TargetStatistics(nn.Module):
    """The mean and deviation of each regression output's targets, in the box coder's units."""

    output_axes = {"mean": 0, "std": 0}
    mean: Tensor
    std: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(outputs))
        self.register_buffer("std", torch.ones(outputs))

    def forward(self, standardised: Tensor) -> Tensor:
        return standardised * self.std + self.mean


@MODELS.register_module()
class FastRCNNBBoxHead(BBoxHead):
    """Towers of two fully connected layers, a classifier, and a regressor of standardised targets.

    Args:
        in_channels: Of all towers together. Each takes an equal share.
        fc_out_channels, dropout: Of fc6 and fc7.
        num_towers: They share no weights, and their outputs are concatenated.
        regression_tower: The last tower feeds the regressor, and the others the classifier.
        init_cfg: ``dict(type="Pretrained")`` gives every tower VGG-16's ImageNet fc6 and fc7.
        settings: Those of mmdet's ``BBoxHead``.
    """

    def __init__(
        self,
        in_channels: int,
        fc_out_channels: int = 4096,
        dropout: float = 0.0,
        num_towers: int = 1,
        regression_tower: bool = False,
        roi_feat_size: int = 7,
        init_cfg: OptMultiConfig = None,
        **settings: Any,
    ) -> None:
        if in_channels % num_towers or num_towers <= regression_tower:
            raise UserError(f"{num_towers} towers cannot share in_channels={in_channels}")
        self.from_hub = init_cfg == FROM_HUB
        # To the parent, the towers' output is a block of one cell.
        width = fc_out_channels * (num_towers - regression_tower)
        own_init = None if self.from_hub else init_cfg
        super().__init__(in_channels=width, roi_feat_size=1, init_cfg=own_init, **settings)
        self.regression_tower = regression_tower
        if regression_tower:
            self.fc_reg: nn.Linear = nn.Linear(fc_out_channels, self.fc_reg.out_features)
        self.statistics = TargetStatistics(self.fc_reg.out_features)
        inputs = in_channels // num_towers * roi_feat_size**2
        self.towers = nn.ModuleList(
            Tower(inputs, fc_out_channels, dropout) for _ in range(num_towers)
        )

    def init_weights(self) -> None:
        super().init_weights()
        if not self.from_hub:
            return
        published, weights = imagenet_weights(), {}
        for ours, theirs in (("fc6", "pre_logits.fc1"), ("fc7", "pre_logits.fc2")):
            weights[f"{ours}.weight"] = published[f"{theirs}.weight"].flatten(1)
            weights[f"{ours}.bias"] = published[f"{theirs}.bias"]
        for tower in self.towers:
            if any(weights[key].shape != own.shape for key, own in tower.state_dict().items()):
                raise UserError(
                    "ImageNet's fc6 and fc7 need towers of 512×7×7 inputs and 4096 outputs: set "
                    "the box head's init_cfg=None"
                )
            tower.load_state_dict(weights)

    def class_layouts(self) -> dict[str, ClassLayout]:
        """For ``FineTuneHook``."""
        classifiers = self.fc_cls.out_features // (self.num_classes + 1)
        layouts = {"fc_cls": ClassLayout(classifiers, after=1)}
        if not self.reg_class_agnostic:
            layouts |= dict.fromkeys(("fc_reg", "statistics"), ClassLayout(width=4))
        return layouts

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and offsets in the box coder's units, both in float32."""
        shares = x.chunk(len(self.towers), dim=1)
        hidden = [tower(share) for tower, share in zip(self.towers, shares, strict=True)]
        with torch.autocast(x.device.type, enabled=False):  # bf16 would quantise the boxes.
            for_boxes = hidden.pop().float() if self.regression_tower else None
            for_classes = torch.cat(hidden, dim=1).float()
            offsets = self.fc_reg(for_classes if for_boxes is None else for_boxes)
            return self.fc_cls(for_classes), self.statistics(offsets)

    def probabilities(self, logits: Tensor) -> Tensor:
        """(R, K+1)."""
        return self.loss_cls.get_activation(logits) if self.custom_activation else logits.softmax(1)

    def loss_and_target(
        self,
        cls_score: Tensor,
        bbox_pred: Tensor,
        rois: Tensor,
        sampling_results: Sequence[SamplingResult],
        rcnn_train_cfg: ConfigType,
        **unused: Any,
    ) -> dict:
        """Both terms are sums over the batch's RoIs, divided by their number."""
        targets = self.get_targets(sampling_results, rcnn_train_cfg)
        labels, weights, offsets, _ = targets
        count, foreground = max(len(labels), 1), labels < self.num_classes
        loss_cls, box_weights = self._classify(cls_score, labels, weights, sampling_results)

        group = torch.zeros_like(labels) if self.reg_class_agnostic else labels
        columns = 4 * group[foreground, None] + torch.arange(4, device=labels.device)
        found, wanted = bbox_pred[foreground].gather(1, columns), offsets[foreground]
        if self.reg_decoded_bbox:
            found = self.bbox_coder.decode(rois[foreground, 1:], found)
        else:
            found, wanted = (x / self.statistics.std[columns] for x in (found, wanted))
        box_weights = box_weights[foreground, None].expand(-1, 4)
        loss_bbox = self.loss_bbox(found, wanted, box_weights, avg_factor=count)

        right = self.probabilities(cls_score.detach()).argmax(1) == labels
        losses = {"loss_cls": loss_cls, "loss_bbox": loss_bbox, "acc": 100 * right.sum() / count}
        return {"loss_bbox": losses, "bbox_targets": targets}  # mmdet's keys

    def _classify(
        self, logits: Tensor, labels: Tensor, weights: Tensor, samples: Sequence[SamplingResult]
    ) -> tuple[Tensor, Tensor]:
        """The classification loss, and the weight of each RoI's regression loss."""
        loss = self.loss_cls(logits, labels, weights, avg_factor=max(len(labels), 1))
        return loss, torch.ones_like(weights)
