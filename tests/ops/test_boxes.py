import pytest
import torch
from mmcv.ops import batched_nms
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from torchvision.ops import box_iou, complete_box_iou_loss

from mmunified.errors import UserError
from mmunified.ops.boxes import best_after_nms, paired_ciou, paired_iou
from models import random_boxes


def test_overlaps_equal_torchvisions():
    generator = torch.Generator().manual_seed(0)
    corners = [random_boxes(generator, 300, 1000, 1000) for _ in range(2)]
    centred = [bbox_xyxy_to_cxcywh(boxes) for boxes in corners]
    torch.testing.assert_close(paired_iou(*centred), box_iou(*corners).diagonal())
    torch.testing.assert_close(1 - paired_ciou(*centred), complete_box_iou_loss(*corners))


def test_ciou_of_a_collapsed_or_perfect_box_has_a_finite_gradient():
    boxes = torch.tensor([[5.0, 5, 0, 0], [5, 5, 4, 2]], requires_grad=True)
    ciou = paired_ciou(boxes, torch.tensor([[5.0, 5, 4, 2]] * 2))
    assert ciou[0] <= 0 and ciou[1] == 1
    assert torch.autograd.grad(ciou.sum(), boxes)[0].isfinite().all()


@pytest.mark.legacy
@pytest.mark.parametrize("kind", ["nms", "soft_nms"])
@pytest.mark.parametrize("limit", [1, 7, 20, 1000])
def test_nms_on_the_best_few_equals_nms_on_all(kind, limit):
    generator = torch.Generator().manual_seed(limit)
    # Heavy overlap, so that the first few candidates are not enough.
    boxes = random_boxes(generator, 8, 200, 200).repeat(60, 1)
    boxes += torch.rand(480, 4, generator=generator)
    scores = torch.rand(480, 3, generator=generator) * torch.linspace(1, 0.3, 8).repeat(60)[:, None]
    nms = dict(type=kind, iou_threshold=0.5)
    rows, labels = (scores > 0.1).nonzero(as_tuple=True)
    try:
        wanted, kept = batched_nms(boxes[rows], scores[rows, labels], labels, nms)
    except UserError:
        pytest.skip("needs mmcv's compiled ops")
    found = best_after_nms(boxes, scores, 0.1, nms, limit)
    torch.testing.assert_close(found, (rows[kept[:limit]], labels[kept[:limit]], wanted[:limit, 4]))


def test_nms_with_nothing_over_the_threshold():
    found = best_after_nms(torch.rand(5, 4), torch.zeros(5, 2), 0.0, dict(iou_threshold=0.5), 10)
    assert [tuple(part.shape) for part in found] == [(0,), (0,), (0,)]
