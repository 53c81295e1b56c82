"""The substitutes, called through mmcv's own wrappers, against plain loops and compiled mmcv."""

import itertools
import math
import sys
from contextlib import contextmanager

import mmcv._ext
import mmcv.ops
import pytest
import torch
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from torch.testing import assert_close

from mmunified.errors import UserError
from mmunified.ops import mmcv_substitutes

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
on_each_device = pytest.mark.parametrize("device", ["cpu", GPU])
needs_compiled = pytest.mark.skipif(
    mmcv._ext.__file__.endswith(".py"), reason="needs mmcv's compiled ops"
)


@contextmanager
def substituted():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("nms", "roi_align", "focal_loss"):
            patch.setattr(sys.modules[f"mmcv.ops.{name}"], "ext_module", mmcv_substitutes)
        yield


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_boxes(count, span):
    corners = torch.rand(count, 2) * span - 2
    return torch.cat([corners, corners + torch.rand(count, 2) * span / 2], dim=1)


def random_rois(count):
    """On a batch of two 16-pixel images. Some cross the border, and one has no area."""
    boxes = random_boxes(count, 16)
    boxes[0, 2:] = boxes[0, :2]
    return torch.cat([torch.randint(2, (count, 1)), boxes], dim=1)


def value_and_gradient(function, tensor):
    tensor = tensor.clone().requires_grad_()
    value = function(tensor)
    upstream = torch.linspace(-1, 2, value.numel()).view_as(value).to(value)
    return value, torch.autograd.grad(value, tensor, upstream)[0]


def looped_nms(boxes, scores, threshold, offset):
    def area(x1, y1, x2, y2):
        return max(x2 - x1 + offset, 0) * max(y2 - y1 + offset, 0)

    def iou(a, b):
        common = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
        return common / (area(*a) + area(*b) - common)

    boxes, kept = boxes.tolist(), []
    for index in scores.argsort(descending=True).tolist():
        if all(iou(boxes[index], boxes[other]) <= threshold for other in kept):
            kept.append(index)
    return kept


def looped_roi_align(features, rois, size, scale, samples):
    """Mask R-CNN's definition: the mean of bilinear samples on a regular grid in each bin."""

    def taps(start, end, bins, length):
        weights = torch.zeros(bins, length)
        for cell, sample in itertools.product(range(bins), range(samples)):
            point = (start + (end - start) * (cell + (sample + 0.5) / samples) / bins) * scale - 0.5
            if -1 <= point <= length:
                distance = (torch.arange(length) - min(max(point, 0), length - 1)).abs()
                weights[cell] += (1 - distance).clamp(min=0) / samples
        return weights

    height, width = features.shape[2:]
    return torch.stack(
        [
            taps(y1, y2, size[0], height) @ features[int(image)] @ taps(x1, x2, size[1], width).T
            for image, x1, y1, x2, y2 in rois.tolist()
        ]
    )


@on_each_device
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("count", [0, 150])
def test_nms_matches_a_loop(device, offset, count):
    boxes, scores = random_boxes(count, 20), torch.rand(count)
    with substituted():
        _, kept = mmcv.ops.nms(boxes.to(device), scores.to(device), 0.4, offset)
    assert kept.tolist() == looped_nms(boxes, scores, 0.4, offset)


@needs_compiled
@on_each_device
@pytest.mark.parametrize("offset", [0, 1])
def test_nms_matches_compiled(device, offset):
    boxes, scores = random_boxes(2000, 60).to(device), torch.rand(2000).to(device)
    expected = mmcv.ops.nms(boxes, scores, 0.5, offset, 0.1)
    with substituted():
        assert_close(mmcv.ops.nms(boxes, scores, 0.5, offset, 0.1), expected, rtol=0, atol=0)


@on_each_device
def test_roi_align_matches_a_loop(device):
    features, rois = torch.randn(2, 3, 8, 9), random_rois(12)
    expected = value_and_gradient(lambda x: looped_roi_align(x, rois, (3, 2), 0.5, 2), features)
    layer = mmcv.ops.RoIAlign((3, 2), 0.5, 2)
    with substituted():
        actual = value_and_gradient(lambda x: layer(x, rois.to(device)), features.to(device))
    assert_close(actual, expected, check_device=False)


@needs_compiled
@on_each_device
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align_matches_compiled(device, aligned, samples):
    features, rois = torch.randn(2, 3, 8, 9).to(device), random_rois(40).to(device)
    layer = mmcv.ops.RoIAlign((3, 2), 0.5, samples, aligned=aligned)
    expected = value_and_gradient(lambda x: layer(x, rois), features)
    with substituted():
        assert_close(value_and_gradient(lambda x: layer(x, rois), features), expected)


def test_roi_align_keeps_coordinates_exact_under_bfloat16():
    features = torch.randn(1, 2, 4, 1000).bfloat16()
    rois = torch.tensor([[0, 901.3, 0.5, 906.9, 3.5]])
    with substituted():
        pooled = mmcv.ops.RoIAlign((2, 2), 1.0, 2)(features, rois)
    assert_close(pooled, looped_roi_align(features.float(), rois, (2, 2), 1.0, 2).bfloat16())


def test_roi_align_of_no_boxes_has_zero_gradient():
    layer, features = mmcv.ops.RoIAlign(2), torch.randn(1, 3, 4, 4)
    with substituted():
        pooled, gradient = value_and_gradient(lambda x: layer(x, torch.zeros(0, 5)), features)
    assert pooled.shape == (0, 3, 2, 2)
    assert_close(gradient, torch.zeros_like(features))


def focal_loss_and_gradient(logits, labels, gamma=2.0, weight=None):
    return value_and_gradient(
        lambda x: mmcv.ops.sigmoid_focal_loss(x, labels, gamma, 0.25, weight, "none"), logits
    )


@on_each_device
@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_focal_loss_matches_mmdets_python_version(device, gamma, weighted):
    # Label 5 is the background, for which mmcv defines no class weight.
    logits, labels = torch.randn(50, 5) * 2, torch.randint(5 if weighted else 6, (50,))
    weight = torch.rand(5) if weighted else None
    targets, row_weight = torch.eye(6)[labels, :5], weight[labels] if weighted else None
    expected = value_and_gradient(
        lambda x: py_sigmoid_focal_loss(x, targets, row_weight, gamma, 0.25, "none"), logits
    )
    with substituted():
        actual = focal_loss_and_gradient(
            logits.to(device), labels.to(device), gamma, weight.to(device) if weighted else None
        )
    assert_close(actual, expected, check_device=False)


def test_focal_loss_is_exact_for_saturated_logits():
    logits = torch.tensor([[200.0, -200.0, 0.0], [-200.0, 200.0, -200.0]])
    with substituted():
        loss, gradient = focal_loss_and_gradient(logits, torch.tensor([0, 0]), gamma=0.5)
    assert_close(loss, torch.tensor([[0, 0, 0.75 * 0.5**0.5 * math.log(2)], [50, 150, 0]]))
    assert gradient.isfinite().all()


@needs_compiled
@pytest.mark.gpu
def test_focal_loss_matches_compiled():
    """mmcv has this kernel for CUDA only."""
    logits, labels = torch.randn(200, 5).cuda(), torch.randint(6, (200,)).cuda()
    expected = focal_loss_and_gradient(logits, labels)
    with substituted():
        assert_close(focal_loss_and_gradient(logits, labels), expected)


def test_other_ops_fail_by_name_with_the_remedy():
    with substituted():
        with pytest.raises(UserError, match="softnms.*mmunified build-ops"):
            mmcv.ops.soft_nms(random_boxes(3, 20), torch.rand(3))
        with pytest.raises(UserError, match="pool_mode='max'.*mmunified build-ops"):
            mmcv.ops.RoIAlign(2, pool_mode="max")(torch.rand(2, 1, 8, 8), random_rois(2))
