"""Which predictions answer for which boxes. A whole batch is assigned at once."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from mmdet.utils import InstanceList
from torch import Tensor

from mmunified.ops.boxes import paired_iou
from mmunified.yolor.priors import FIRST_CLASS, OBJECTNESS, Priors, decode

_LEAST_LOG = -100  # as in torch's binary cross-entropy


@dataclass(frozen=True)
class Targets:
    """The boxes of a batch: image (G,), label (G,), and centre and size in pixels (G, 4)."""

    images: Tensor
    labels: Tensor
    boxes: Tensor

    @classmethod
    def of(cls, instances: InstanceList) -> "Targets":
        images = [torch.full_like(one.labels, image) for image, one in enumerate(instances)]
        return cls(
            torch.cat(images),
            torch.cat([one.labels for one in instances]),
            bbox_xyxy_to_cxcywh(torch.cat([one.bboxes for one in instances]).float()),
        )


def shape_mismatch(sizes: Tensor, anchors: Tensor) -> Tensor:
    """The worst side ratio, 1 or more, between sizes and anchors, (..., 2) each."""
    ratio = sizes / anchors
    return ratio.maximum(1 / ratio).amax(-1)


@TASK_UTILS.register_module()
class YOLORAssigner:
    """The published rule, applied on every level.

    A box takes each anchor whose sides are within ``max_ratio`` of its own, in the cell of its
    centre and in the two side neighbours that the centre is nearest to. Boxes may share a prior.
    """

    cell_steps: tuple[tuple[int, int], ...] = ((0, 0), (1, 0), (0, 1))

    def __init__(self, max_ratio: float = 4.0) -> None:
        self.max_ratio = max_ratio

    def candidates(self, priors: Priors, targets: Targets) -> tuple[Tensor, Tensor]:
        """Pairs of (box index, prior index) that the shapes and positions allow, by box."""
        mismatch = shape_mismatch(targets.boxes[:, None, None, 2:], priors.anchors)  # (G, L, A)
        centres = targets.boxes[:, None, :2] / priors.strides[:, None]  # (G, L, 2) in cells
        fraction = centres % 1
        before = (fraction < 0.5) & (centres > 1)
        after = (fraction > 0.5) & (centres < priors.grids - 1)
        towards = after.long() - before.long()  # (G, L, 2); 0 where there is no neighbour

        steps = towards.new_tensor(self.cell_steps)  # (S, 2)
        exists = (steps <= towards.abs()[:, :, None]).all(-1)  # (G, L, S)
        cells = centres.long()[:, :, None] + steps * towards[:, :, None]
        cells = cells.clamp(min=0).minimum(priors.grids[:, None] - 1)
        allowed = exists[..., None] & (mismatch < self.max_ratio)[:, :, None]  # (G, L, S, A)
        box, level, step, anchor = allowed.nonzero(as_tuple=True)
        return box, priors.index(level, cells[box, level, step], anchor)

    def assign(
        self, predictions: Tensor, priors: Priors, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        """The positives, as pairs of (box index, prior index). ``predictions`` is (N, P, 5+K)."""
        return self.candidates(priors, targets)


def _class_cost(rows: Tensor, slot: Tensor, labels: Tensor) -> Tensor:
    """(M,) binary cross-entropy of √(objectness · class) in ``rows[slot]``, against one-hot labels.

    In a crowd many boxes are offered one prior, so its sum over the classes is taken once.
    """
    distinct, own = slot.unique(return_inverse=True)
    scores = rows[distinct, OBJECTNESS:].sigmoid_()
    scores = scores[:, 1:].mul_(scores[:, :1].clone()).sqrt_()
    if_present = scores[own, labels].log().clamp(min=_LEAST_LOG)
    if_absent = scores.neg_().log1p_().clamp_(min=_LEAST_LOG)
    return if_absent[own, labels] - if_present - if_absent.sum(1)[own]


@TASK_UTILS.register_module()
class YOLORSimOTAAssigner(YOLORAssigner):
    """SimOTA (Ge et al., 2021) among the priors that can decode to each box.

    A box takes its k cheapest candidates, k being the sum of its ``top_ious`` best IoUs, and a
    contested prior goes to its cheapest claimant. mmdet's ``SimOTAAssigner`` would also offer cells
    from which this head cannot reach the box's centre.
    """

    cell_steps = (*YOLORAssigner.cell_steps, (1, 1))

    def __init__(self, max_ratio: float = 4.0, top_ious: int = 10, iou_weight: float = 3.0) -> None:
        super().__init__(max_ratio)
        self.top_ious, self.iou_weight = top_ious, iou_weight

    @torch.no_grad()
    def assign(
        self, predictions: Tensor, priors: Priors, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        box, prior = self.candidates(priors, targets)
        if not len(box):
            return box, prior
        slot = targets.images[box] * predictions.shape[1] + prior
        rows = predictions.flatten(0, 1)
        iou = paired_iou(decode(rows[slot, :FIRST_CLASS], priors.table[prior]), targets.boxes[box])
        class_cost = _class_cost(rows, slot, targets.labels[box])
        # A diverged network must reach the loss, which reports it.
        cost = (class_cost - self.iou_weight * (iou + 1e-7).log()).nan_to_num()
        claims = self._cheapest(box, cost, iou.nan_to_num())

        slot = slot[claims]
        order = cost[claims].argsort(stable=True)
        order = order[slot[order].argsort(stable=True)]  # by prior, the cheapest claim first
        first = F.pad(slot[order].diff() != 0, (1, 0), value=True)
        won = claims[order[first]]
        return box[won], prior[won]

    def _cheapest(self, box: Tensor, cost: Tensor, iou: Tensor) -> Tensor:
        """Indices of each box's k cheapest candidates. ``box`` is sorted."""
        counts = box.bincount()
        starts = counts.cumsum(0) - counts
        column = torch.arange(len(box), device=box.device) - starts[box]
        shape = (len(counts), max(int(counts.max()), self.top_ious))
        ious = iou.new_zeros(shape).index_put((box, column), iou)
        costs = cost.new_full(shape, torch.inf).index_put((box, column), cost)
        k = ious.topk(self.top_ious).values.sum(1).long().clamp(min=1)
        rank = costs.argsort(dim=1, stable=True).argsort(dim=1)
        return (rank[box, column] < k[box]).nonzero()[:, 0]
