"""YOLOR's loss."""

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.utils import reduce_mean
from torch import Tensor, nn

from mmunified.errors import check_choice
from mmunified.ops.boxes import paired_ciou
from mmunified.yolor.assigners import Targets
from mmunified.yolor.priors import FIRST_CLASS, OBJECTNESS, Priors, decode

_BALANCE = {3: (4, 1, 0.4), 4: (4, 1, 0.4, 0.1), 5: (4, 1, 0.5, 0.4, 0.1)}


@MODELS.register_module()
class YOLORLoss(nn.Module):
    """CIoU for the boxes, and binary cross-entropy for objectness and classes.

    Args:
        box, obj, cls: The terms' gains. Their published dependence on the number of classes and
            levels is applied here.
        average: "level" is the published rule: each term is averaged on each level, and the levels
            are summed. "positives" divides each term's sum by the number of positives, so that the
            terms keep their proportions at any image size and object density.
    """

    def __init__(
        self, box: float = 0.05, obj: float = 0.7, cls: float = 0.3, average: str = "level"
    ) -> None:
        super().__init__()
        check_choice("average", average, ("level", "positives"))
        self.box, self.obj, self.cls, self.average = box, obj, cls, average

    def forward(
        self, predictions: Tensor, priors: Priors, targets: Targets, box: Tensor, prior: Tensor
    ) -> dict[str, Tensor]:
        """``predictions`` is (N, P, 5+K); ``box`` and ``prior`` index the M positive pairs."""
        num_images, num_priors, _ = predictions.shape
        slot = targets.images[box] * num_priors + prior
        picked = predictions.flatten(0, 1).index_select(0, slot)
        ciou = paired_ciou(decode(picked, priors.table[prior]), targets.boxes[box])

        # Where boxes share a prior, the best one sets its target, on every device alike.
        quality = ciou.new_zeros(num_images * num_priors)
        quality.scatter_reduce_(0, slot, ciou.detach(), "amax")
        obj = F.binary_cross_entropy_with_logits(
            predictions[..., OBJECTNESS], quality.view(num_images, -1), reduction="none"
        ).sum(0)  # (P,)

        logits = picked[:, FIRST_CLASS:]
        # Binary cross-entropy, (M,), without a one-hot target for every pair.
        cls = F.softplus(logits).sum(1) - logits.gather(1, targets.labels[box, None])[:, 0]

        if self.average == "positives":
            count = obj.new_tensor(len(prior))
            # In validation, ranks compute different numbers of losses and must not wait for others.
            share = 1 / (reduce_mean(count) if self.training else count).clamp(min=num_images)
            box_weight = obj_weight = cls_weight = share
        else:
            box_weight, obj_weight, cls_weight = self._level_weights(priors, prior, num_images)
        return {
            "loss_bbox": self.box * ((1 - ciou) * box_weight).sum(),
            "loss_obj": self.obj * (obj * obj_weight).sum(),
            "loss_cls": self.cls * (logits.shape[1] > 1) * (cls * cls_weight).sum(),
        }

    @staticmethod
    def _level_weights(
        priors: Priors, prior: Tensor, num_images: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The weight of each box term (M,), objectness term (P,) and class sum (M,)."""
        num_levels = len(priors.strides)
        level = priors.levels[prior]
        box = 3 / num_levels / torch.bincount(level)[level]
        balance = priors.strides.new_tensor(_BALANCE[num_levels]) * (1.4 if num_levels > 3 else 1)
        obj = 3 / num_levels * balance / (num_images * priors.counts)
        return box, obj[priors.levels], box / 80  # a mean over K classes, times K/80
