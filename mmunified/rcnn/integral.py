"""MultiPath's integral loss: n classifiers, each with its own IoU threshold for the foreground."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.task_modules import SamplingResult
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_overlaps
from mmdet.utils import ConfigType, OptConfigType
from torch import Tensor, nn

from mmunified.errors import UserError
from mmunified.host.runner import as_list
from mmunified.rcnn.bbox_head import FastRCNNBBoxHead

THRESHOLDS = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75)


@MODELS.register_module()
class IntegralLoss(nn.Module):
    """The mean of one softmax loss over classifiers whose logits lie side by side, (R, n·(K+1)).

    mmdet's RoI heads ask a loss with these two flags how many logits there are and what they mean.
    """

    custom_cls_channels = custom_activation = True

    def __init__(self, classifiers: int, loss: ConfigType) -> None:
        super().__init__()
        if loss.get("use_sigmoid"):
            raise UserError("The integral loss averages softmax outputs: set use_sigmoid=False")
        self.classifiers, self.loss = classifiers, MODELS.build(loss)

    def get_cls_channels(self, num_classes: int) -> int:
        return self.classifiers * (num_classes + 1)

    def get_activation(self, logits: Tensor) -> Tensor:
        return logits.unflatten(1, (self.classifiers, -1)).softmax(2).mean(1)

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Labels and weights are (R, n)."""
        each = logits.unflatten(1, (self.classifiers, -1)).flatten(0, 1)
        return self.loss(each, labels.flatten(), weights.flatten(), avg_factor=max(len(logits), 1))


@MODELS.register_module()
class IntegralBBoxHead(FastRCNNBBoxHead):
    """Trains a classifier at each threshold, and averages their softmax outputs at test time.

    A sampled foreground RoI is background to the classifiers whose threshold its IoU misses, and
    counts for the regressor as often as it is foreground. A batch that was sampled for one
    ``threshold`` trains that classifier alone.

    Args:
        thresholds: In rising order. The first should be the assigner's ``pos_iou_thr``.
        loss_cls: Each classifier's loss.
        settings: Those of ``FastRCNNBBoxHead``.
    """

    def __init__(
        self,
        thresholds: Sequence[float] = THRESHOLDS,
        loss_cls: OptConfigType = None,
        **settings: Any,
    ) -> None:
        loss = {"classifiers": len(thresholds), "loss": loss_cls or {"type": "CrossEntropyLoss"}}
        super().__init__(loss_cls={"type": IntegralLoss.__name__, **loss}, **settings)
        self.thresholds = tuple(thresholds)

    def init_weights(self) -> None:
        super().init_weights()
        if not any(one["type"] == "Pretrained" for one in as_list(self.init_cfg)):
            copies = self.fc_cls.weight.data.unflatten(0, (len(self.thresholds), -1))
            copies[1:] = copies[0]  # All start from the same draw.

    def _classify(
        self, logits: Tensor, labels: Tensor, weights: Tensor, samples: Sequence[SamplingResult]
    ) -> tuple[Tensor, Tensor]:
        chosen = getattr(samples[0], "threshold", None)
        shares = logits.new_tensor([chosen in (None, one) for one in self.thresholds])
        shares /= shares.sum()
        overlaps = torch.cat([_overlaps(sample) for sample in samples])
        passes = overlaps[:, None] >= logits.new_tensor(self.thresholds)  # (R, n)
        passes[:, 0] = True  # The assigner may have rescued a box's best poor match.
        own_labels = torch.where(passes, labels[:, None], self.num_classes)
        loss = self.loss_cls(logits, own_labels, weights[:, None] * shares)
        return loss, (passes * shares).sum(1)


def _overlaps(sample: SamplingResult) -> Tensor:
    """Each sampled RoI's IoU with its box, or 0 for the background."""
    matched = bbox_overlaps(sample.pos_priors, sample.pos_gt_bboxes, is_aligned=True)
    return torch.cat([matched, matched.new_zeros(len(sample.neg_priors))])
