"""Batched assignment and the loss, against plain loops over boxes and levels."""

import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from mmdet.models.task_modules import SimOTAAssigner
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torchvision.ops import box_iou, complete_box_iou_loss

from mmunified.yolor import YOLORAssigner, YOLORHead, YOLORSimOTAAssigner
from mmunified.yolor.assigners import Targets
from mmunified.yolor.priors import Priors, decode, flatten
from models import instances, random_boxes

HEIGHT, WIDTH, CLASSES = 128, 192, 4


def scene(seed, levels=3, counts=(6, 0, 9), **settings):
    generator = torch.Generator().manual_seed(seed)
    head = YOLORHead(CLASSES, [8] * levels, **settings)
    maps = [
        torch.randn(len(counts), 27, HEIGHT // s, WIDTH // s, generator=generator).requires_grad_()
        for s in head.strides
    ]
    truth = [
        instances(
            random_boxes(generator, count, HEIGHT, WIDTH),
            torch.randint(CLASSES, (count,), generator=generator),
        )
        for count in counts
    ]
    return head, maps, truth


def published_positives(head, truth):
    """Rows of (level, image, anchor, row, column, box, label)."""
    for level, stride in enumerate(head.strides):
        for image, one in enumerate(truth):
            for box, label in zip(one.bboxes, one.labels.tolist(), strict=True):
                x1, y1, x2, y2 = box.tolist()
                x, y, w, h = (x1 + x2) / 2 / stride, (y1 + y2) / 2 / stride, x2 - x1, y2 - y1
                cells = [(int(x), int(y))]
                cells += [(int(x) - 1, int(y))] * (x % 1 < 0.5 and x > 1)
                cells += [(int(x) + 1, int(y))] * (x % 1 > 0.5 and x < WIDTH / stride - 1)
                cells += [(int(x), int(y) - 1)] * (y % 1 < 0.5 and y > 1)
                cells += [(int(x), int(y) + 1)] * (y % 1 > 0.5 and y < HEIGHT / stride - 1)
                for anchor, (aw, ah) in enumerate(head.anchors[level].tolist()):
                    if max(w / aw, aw / w, h / ah, ah / h) < 4:
                        yield from ((level, image, anchor, r, c, box, label) for c, r in cells)


def looped_terms(head, maps, truth):
    """Per level: each positive's box and class loss, and each prior's objectness loss."""
    positives = list(published_positives(head, truth))
    for level, (raw, stride) in enumerate(zip(maps, head.strides, strict=True)):
        raw = raw.unflatten(1, (3, -1))
        quality, boxes, classes = torch.zeros_like(raw[:, :, 0]), [], []
        for _, image, anchor, row, column, box, label in (p for p in positives if p[0] == level):
            t = raw[image, anchor, :, row, column]
            centre = (2 * t[:2].sigmoid() - 0.5 + torch.tensor([column, row])) * stride
            size = (2 * t[2:4].sigmoid()) ** 2 * head.anchors[level, anchor]
            boxes.append(
                complete_box_iou_loss(torch.cat([centre - size / 2, centre + size / 2]), box)
            )
            where = image, anchor, row, column
            quality[where] = max(quality[where], 1 - boxes[-1].item())
            classes.append(F.binary_cross_entropy_with_logits(t[5:], torch.eye(CLASSES)[label]))
        obj = F.binary_cross_entropy_with_logits(raw[:, :, 4], quality, reduction="none")
        yield boxes, classes, obj


def assert_same_losses(found, wanted, maps):
    torch.testing.assert_close(list(found.values()), wanted, rtol=1e-4, atol=1e-6)
    gradients = [torch.autograd.grad(sum(terms), maps) for terms in (found.values(), wanted)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


@pytest.mark.legacy
@pytest.mark.parametrize("seed, levels", [(0, 3), (1, 3), (2, 4)])
def test_published_loss_and_its_gradient(seed, levels):
    head, maps, truth = scene(seed, levels)
    box = obj = cls = 0
    for (boxes, classes, objectness), balance in zip(
        looped_terms(head, maps, truth), (4, 1, 0.4, 0.1), strict=False
    ):
        box += sum(boxes) / max(1, len(boxes))
        cls += sum(classes) / max(1, len(classes))
        obj += balance * objectness.mean()
    q, kappa = 3 / levels, 1.4 if levels == 4 else 1
    wanted = [0.05 * q * box, 0.7 * q * kappa * obj, 0.3 * CLASSES / 80 * q * cls]
    assert_same_losses(head.loss_by_feat(maps, truth), wanted, maps)


def test_loss_averaged_over_positives():
    loss = dict(type="YOLORLoss", box=5, obj=2, cls=3, average="positives")
    head, maps, truth = scene(3, loss=loss)
    boxes, classes, objectness = zip(*looped_terms(head, maps, truth), strict=True)
    boxes, classes = sum(boxes, []), sum(classes, [])
    sums = [5 * sum(boxes), 2 * sum(o.sum() for o in objectness), 3 * CLASSES * sum(classes)]
    assert_same_losses(head.loss_by_feat(maps, truth), [s / len(boxes) for s in sums], maps)


@pytest.mark.parametrize("assigner", ["YOLORAssigner", "YOLORSimOTAAssigner"])
@pytest.mark.parametrize("average", ["level", "positives"])
def test_a_batch_without_boxes_trains_objectness_alone(assigner, average):
    settings = dict(
        loss=dict(type="YOLORLoss", average=average), train_cfg=dict(assigner=dict(type=assigner))
    )
    head, maps, truth = scene(0, counts=(0, 0), **settings)
    losses = head.loss_by_feat(maps, truth)
    assert losses["loss_bbox"] == losses["loss_cls"] == 0 < losses["loss_obj"]
    for gradient in torch.autograd.grad(sum(losses.values()), maps):
        per_output = gradient.unflatten(1, (3, -1)).abs().sum((0, 1, 3, 4))
        assert per_output.nonzero().tolist() == [[4]]


def test_one_class_has_no_class_loss():
    maps = [torch.randn(1, 18, 16 // 2**level, 16 // 2**level) for level in range(3)]
    losses = YOLORHead(1, [8] * 3).loss_by_feat(maps, [instances([10, 10, 50, 60], [0])])
    assert losses["loss_cls"] == 0 < losses["loss_bbox"]


def flat(head, maps, truth):
    return flatten(maps, 3).detach(), Priors.of(maps, head.anchors, head.strides), Targets.of(truth)


@pytest.mark.parametrize("seed", range(10))
def test_published_positives(seed):
    head, maps, truth = scene(seed)
    predictions, priors, targets = flat(head, maps, truth)
    box, prior = YOLORAssigner().assign(predictions, priors, targets)
    columns = [priors.levels[prior], targets.images[box], prior % 3]
    columns += [priors.table[prior, 1].long(), priors.table[prior, 0].long(), targets.labels[box]]
    found = Counter(map(tuple, torch.stack(columns, 1).tolist()))
    assert found == Counter((*p[:5], p[6]) for p in published_positives(head, truth))


@pytest.mark.parametrize("seed", range(10))
def test_simota_equals_mmdets_matching_on_the_same_candidates(seed):
    head, maps, truth = scene(seed, counts=(25,))
    predictions, priors, targets = flat(head, maps, truth)
    assigner = YOLORSimOTAAssigner()
    offered = torch.zeros(predictions.shape[1], 25, dtype=torch.bool)
    offered[assigner.candidates(priors, targets)[::-1]] = True

    boxes = bbox_cxcywh_to_xyxy(decode(predictions[0], priors.table))
    iou = box_iou(boxes, truth[0].bboxes) * offered
    scores = (predictions[0, :, 4:5].sigmoid() * predictions[0, :, 5:].sigmoid()).sqrt()
    wanted = torch.eye(CLASSES)[targets.labels]
    cost = -(scores.log() @ wanted.T + (1 - scores).log() @ (1 - wanted).T) - 3 * (iou + 1e-7).log()
    # Box by box, so that a contested prior goes to its cheapest claimant, not to a bystander.
    claimed = torch.ones_like(offered)
    for g in range(25):
        column, mask = slice(g, g + 1), claimed[:, g].clone()
        costs = cost[:, column].masked_fill(~offered[:, column], 1e5)
        SimOTAAssigner().dynamic_k_matching(costs, iou[:, column], 1, mask)
        claimed[:, g] = mask & offered[:, g]
    owner = cost.masked_fill(~claimed, math.inf).argmin(1).tolist()
    expected = {(owner[p], p) for p in claimed.any(1).nonzero()[:, 0].tolist()}

    box, prior = assigner.assign(predictions, priors, targets)
    assert (claimed.sum(1) > 1).any()
    assert sorted(zip(box.tolist(), prior.tolist(), strict=True)) == sorted(expected)


def test_simota_offers_only_cells_that_can_reach_the_centre():
    head, maps, truth = scene(0)
    _, priors, targets = flat(head, maps, truth)
    box, prior = YOLORSimOTAAssigner().candidates(priors, targets)
    offsets = targets.boxes[box, :2] / priors.table[prior, 2:3] - priors.table[prior, :2]
    assert offsets.min() > -0.5 and offsets.max() < 1.5
    assert len(box) > len(YOLORAssigner().candidates(priors, targets)[0])
