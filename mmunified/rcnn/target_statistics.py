"""Measures the regression targets before training, so that they can be standardised."""

from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmdet.structures.bbox import bbox_overlaps
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from mmunified.host.runner import bare_model

_FOREGROUND_IOU = 0.5
_SMALLEST_DEVIATION = 1e-3  # Below it, a class has no candidates but its own boxes.


@HOOKS.register_module()
class TargetStatisticsHook(Hook):
    """Sets the box head's ``statistics`` from the training set's foreground proposals and boxes.

    An RPN has no proposals yet, so without a proposal file the box coder's own deviations apply.
    Statistics that came with loaded weights stay.

    Args:
        per_class: Each class has its own, as in Fast R-CNN. MultiPath shares them.
        images: Measures only this many of the first.
    """

    def __init__(self, per_class: bool = True, images: int | None = None) -> None:
        self.per_class, self.images = per_class, images

    def before_train(self, runner: Runner) -> None:
        head, dataset = bare_model(runner).roi_head.bbox_head, runner.train_dataloader.dataset
        is_set = (head.statistics.std != 1).any()
        if runner.iter or is_set or "proposals" not in dataset.get_data_info(0):
            return
        groups = len(head.statistics.std) // 4
        moments = torch.zeros(groups, 3, 4, dtype=torch.float64)  # sums of the powers 0, 1 and 2
        for index in range(len(dataset))[: self.images]:
            labels, targets = _foreground(dataset.get_data_info(index), head.bbox_coder)
            powers = targets.double()[:, None] ** torch.arange(3)[:, None]
            moments.index_add_(0, labels.clamp(max=groups - 1), powers)
        moments[:, 1, 0] = 0  # Mirrored copies cancel the mean of dx.
        shared = _mean_and_deviation(moments.sum(0, keepdim=True), torch.tensor([[0.0], [1.0]]))
        found = _mean_and_deviation(moments, shared) if self.per_class else shared
        mean, std = found.expand(groups, 2, 4).transpose(0, 1).flatten(1)
        head.statistics.load_state_dict({"mean": mean, "std": std})


def _foreground(info: dict, coder: Any) -> tuple[Tensor, Tensor]:
    """The class and target of each foreground candidate in an image."""
    objects = [one for one in info["instances"] if not one["ignore_flag"]]
    labels = torch.tensor([one["bbox_label"] for one in objects], dtype=torch.long)
    truth = torch.tensor([one["bbox"] for one in objects], dtype=torch.float32).reshape(-1, 4)
    if not objects:
        return labels, truth
    proposals = torch.from_numpy(np.asarray(info["proposals"]["bboxes"], np.float32))
    candidates = torch.cat([truth, proposals])
    overlap, nearest = bbox_overlaps(candidates, truth).max(1)
    kept = overlap >= _FOREGROUND_IOU
    return labels[nearest[kept]], coder.encode(candidates[kept], truth[nearest[kept]])


def _mean_and_deviation(moments: Tensor, otherwise: Tensor) -> Tensor:
    """(groups, 2, 4), with ``otherwise`` for a group that has too few candidates."""
    mean, square = (moments[:, 1:] / moments[:, :1]).unbind(1)
    std = (square - mean**2).sqrt()
    is_known = (std > _SMALLEST_DEVIATION).all(1)[:, None, None]
    return torch.where(is_known, torch.stack([mean, std], dim=1), otherwise)
