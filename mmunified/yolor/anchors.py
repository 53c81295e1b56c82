"""Anchors that follow the data."""

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmdet.structures.bbox import get_box_tensor
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from mmunified.host.runner import bare_model, has_loaded_weights
from mmunified.yolor.assigners import shape_mismatch


def coverage(sizes: Tensor, anchors: Tensor, max_ratio: float) -> float:
    """The share of boxes, (G, 2) sides, that some anchor can answer for."""
    mismatch = shape_mismatch(sizes[:, None], anchors.flatten(0, 1)).amin(1)
    return (mismatch < max_ratio).float().mean().item()


def fit_anchors(sizes: Tensor, num_levels: int, num_anchors: int) -> Tensor:
    """(L, A, 2) anchors in order of area: k-means of the log sides, as matching is by ratio."""
    points = sizes.log()
    by_area = points[points.sum(1).argsort()]
    count = num_levels * num_anchors
    centres = by_area[((torch.arange(count) + 0.5) / count * len(points)).long()]
    for _ in range(50):
        nearest = torch.cdist(points, centres).argmin(1)
        members = nearest.bincount(minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_add(0, nearest, points)
        centres = torch.where(members > 0, sums / members, centres)
    return centres[centres.sum(1).argsort()].exp().view(num_levels, num_anchors, 2)


@HOOKS.register_module()
class AnchorFitHook(Hook):
    """Before step 1, refits a ``YOLORHead``'s anchors if they cover too few training boxes.

    The boxes are drawn through the training pipeline, so they have the sizes that the loss sees.
    The anchors are part of the model's state, and so of every checkpoint. Loaded box outputs were
    trained for their anchors, which are therefore kept down to ``min_loaded_coverage``.
    """

    def __init__(
        self, min_coverage: float = 0.98, min_loaded_coverage: float = 0.8, samples: int = 256
    ) -> None:
        self.min_coverage, self.min_loaded_coverage = min_coverage, min_loaded_coverage
        self.samples = samples

    def before_train(self, runner: Runner) -> None:
        head = bare_model(runner).bbox_head
        if runner.iter > 0 or head.anchors_are_fixed:
            return
        dataset = runner.train_dataloader.dataset
        indices = np.resize(np.random.permutation(len(dataset)), self.samples).tolist()
        boxes = torch.cat(
            [get_box_tensor(dataset[i]["data_samples"].gt_instances.bboxes) for i in indices]
        )
        sizes = boxes[:, 2:] - boxes[:, :2]
        sizes = sizes[(sizes > 0).all(1)]
        if len(sizes):
            current = head.anchors.cpu()
            before = coverage(sizes, current, head.assigner.max_ratio)
            fitted = fit_anchors(sizes, *current.shape[:2])
            after = coverage(sizes, fitted, head.assigner.max_ratio)
            message = f"The anchors cover {before:.1%} of the training boxes"
            trained = has_loaded_weights(runner) and not runner.message_hub.get_info(
                "loaded_encoder"
            )
            enough = self.min_loaded_coverage if trained else self.min_coverage
            if before < min(enough, after):
                head.anchors.copy_(fitted)
                refitted = fitted.round().int().tolist()
                runner.logger.warning(f"{message}; refitted to cover {after:.1%}: {refitted}")
            else:
                runner.logger.info(message)
        broadcast(head.anchors)
