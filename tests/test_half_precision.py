"""Boxes of 1,000 pixels under autocast, against float32.

Features and weights are given values that half precision holds exactly, or the heads compute in
float32, so any difference comes from box arithmetic or matching. InfoNCE is in tests/cpc, and the
Hungarian matching in tests/unit.
"""

import copy

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import nn

from mmunified.host.half_precision import guard
from mmunified.host.precision import MixedPrecisionOptimWrapper
from models import build, random_boxes, sample
from regions import small

SIDE = 1024
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def scene():
    generator = torch.Generator().manual_seed(0)
    boxes = torch.cat(
        [random_boxes(generator, 5, SIDE, SIDE), torch.tensor([[3.3, 7, 1021, 1013]])]
    )
    one = sample(SIDE, SIDE, boxes, [0, 1, 2] * 2)
    nearby = boxes.repeat(8, 1) * (1 + 0.03 * torch.randn(48, 4, generator=generator))
    return one, InstanceData(bboxes=nearby.clamp(0, SIDE))


def maps(widths, strides, dtype):
    torch.manual_seed(0)
    shapes = [(1, w, SIDE // s, SIDE // s) for w, s in zip(widths, strides, strict=True)]
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


def both_ways(compute, features):
    """The results under autocast, and in float32 from the same features and draws."""
    torch.manual_seed(1)
    with torch.autocast("cpu", features[0].dtype):
        found = compute(features)
    torch.manual_seed(1)
    return found, compute(tuple(x.float() for x in features))


@HALVES
@pytest.mark.parametrize("assigner", ["YOLORAssigner", "YOLORSimOTAAssigner"])
def test_yolors_assigners_losses_and_boxes(assigner, dtype):
    model = build("yolor/yolor-tiny_coco", train_cfg__assigner__type=assigner)
    head, one = model.bbox_head, scene()[0]

    def compute(features):
        return head.loss(features, [one]), head.candidates(*head(features))

    found, wanted = both_ways(compute, maps(model.widths, head.strides, dtype))
    assert wanted[0]["loss_bbox"] > 0
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


@HALVES
def test_max_iou_matching_and_regression_in_multipath(dtype):
    model, (one, proposals) = small(), scene()
    nn.init.zeros_(model.roi_head.bbox_head.fc_reg.weight)
    nn.init.uniform_(model.roi_head.bbox_head.fc_reg.bias, -1, 1)

    def compute(features):
        (sampled,) = model.roi_head._sample([proposals], [one])
        losses = model.roi_head.loss(features, [proposals], [one])
        moved = model.roi_head.score(features, proposals.bboxes)[1]
        return sampled.pos_priors, sampled.pos_gt_bboxes, losses["loss_bbox"], moved

    found, wanted = both_ways(compute, maps([64] * 3, [4, 8, 16], dtype))
    assert len(wanted[0]) > 6 and wanted[2] > 0
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


@HALVES
def test_a_stock_rpn_proposes_the_same_boxes(dtype):
    settings = dict(neck__out_channels=4, rpn_head__in_channels=4, rpn_head__feat_channels=4)
    with torch.device("meta"):
        head = build("multipath/faster-rcnn-integral_coco", **settings).rpn_head
    head = copy.deepcopy(head.to_empty(device="cpu"))
    head.prior_generator.base_anchors = head.prior_generator.gen_base_anchors()
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    nn.init.constant_(head.rpn_reg.bias, 0.125)
    guard(head)

    def compute(features):
        losses, (proposals,) = head.loss_and_predict(features, [scene()[0]])
        return losses, proposals.bboxes

    found, wanted = both_ways(compute, maps([4] * 5, [4, 8, 16, 32, 64], dtype))
    assert wanted[1].max() > 900
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def wrapper_of(model):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1)), *model.parameters()], 0.1)
    return MixedPrecisionOptimWrapper("bfloat16", optimizer=optimizer)


@pytest.mark.legacy
def test_a_stock_extractor_pools_from_the_exact_rois():
    layer = dict(type="RoIAlign", output_size=7, sampling_ratio=2)
    settings = dict(roi_layer=layer, out_channels=2, featmap_strides=[4, 8])
    extractor = MODELS.build(dict(type="mmdet.SingleRoIExtractor", **settings))
    features, rois = maps([2, 2], [4, 8], torch.bfloat16), scene()[1].bboxes
    rois = torch.cat([torch.zeros(len(rois), 1), rois], dim=1)
    wanted = extractor([x.float() for x in features], rois)
    with wrapper_of(extractor).optim_context(extractor):
        torch.testing.assert_close(extractor(features, rois), wanted, atol=0, rtol=0)


@pytest.mark.parametrize("height", [1, 5])
def test_a_strided_convolution_of_one_column_has_the_right_gradient(height):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(16, 16, 3, stride=2, padding=1), torch.randn(4, 16, height, 1)
    (wanted,) = torch.autograd.grad(conv(x).square().sum(), conv.weight)
    with wrapper_of(conv).optim_context(conv):
        loss = conv(x).float().square().sum()
    assert (torch.autograd.grad(loss, conv.weight)[0] - wanted).norm() < 0.02 * wanted.norm()
