import mmcv.ops
import pytest
import torch
import torch.nn.functional as F
import torchvision

from mmunified.errors import UserError
from mmunified.ops.roi_pool import RoIMaxPool
from mmunified.rcnn import MultiPathRoIExtractor
from models import random_boxes

STRIDES, WIDTHS = [4, 8, 16], [3, 4, 5]
# Each tower's region, and the strides that it reads, in order.
PUBLISHED = [(1, (16, 8, 4)), (1.5, (16, 8)), (2, (16, 8)), (4, (16,)), (1.5, (16, 8, 4))]


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    maps = [torch.rand(2, c, 128 // s, 160 // s) for c, s in zip(WIDTHS, STRIDES, strict=True)]
    boxes = random_boxes(torch.Generator().manual_seed(0), 30, 128, 160)
    return maps, torch.cat([torch.randint(2, (30, 1)), boxes], 1)


def plainly(extractor, maps, rois, pool):
    outputs = []
    for (region, strides), reduction in zip(PUBLISHED, extractor.reductions, strict=True):
        centre, half = (rois[:, 1:3] + rois[:, 3:]) / 2, (rois[:, 3:] - rois[:, 1:3]) / 2 * region
        enlarged = torch.cat([rois[:, :1], centre - half, centre + half], 1)
        blocks = [pool(maps[STRIDES.index(s)], enlarged, 7, 1 / s) for s in strides]
        blocks = [F.normalize(block.flatten(1)).view_as(block) for block in blocks]
        outputs.append(reduction(1000 * torch.cat(blocks, 1)))
    return torch.cat(outputs, 1)


@pytest.mark.legacy
@pytest.mark.parametrize(
    "layer, pool",
    [(None, torchvision.ops.roi_pool), (dict(type="RoIAlign"), mmcv.ops.roi_align)],
)
def test_the_towers_are_wired_as_published(inputs, layer, pool):
    maps, rois = inputs
    maps = [x.requires_grad_() for x in maps]
    extractor = MultiPathRoIExtractor(STRIDES, WIDTHS, 6, regression_region=1.5, roi_layer=layer)
    found, wanted = extractor(maps, rois), plainly(extractor, maps, rois, pool)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)
    gradients = [torch.autograd.grad(x.square().mean(), maps) for x in (found, wanted)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_each_region_and_level_is_pooled_once(inputs):
    extractor, calls = MultiPathRoIExtractor(STRIDES, WIDTHS, 6, regression_region=1.5), []
    for layer in extractor.modules():
        if isinstance(layer, RoIMaxPool):
            layer.register_forward_hook(lambda *call: calls.append(call))
    extractor(*inputs)
    assert len(calls) == len({(r, s) for r, strides in PUBLISHED for s in strides}) == 9


def test_without_normalising_it_starts_as_fast_rcnn(inputs):
    maps, rois = inputs
    extractor = MultiPathRoIExtractor(STRIDES, WIDTHS, 5, [1], level_gains=(1 / 200, 1 / 30, 1))
    wanted = torchvision.ops.roi_pool(maps[-1], rois, 7, 1 / 16)
    torch.testing.assert_close(extractor(maps, rois), wanted)


def test_a_region_outside_the_image_gives_the_bias_and_no_gradient(inputs):
    maps = [x.requires_grad_() for x in inputs[0]]
    extractor = MultiPathRoIExtractor(STRIDES, WIDTHS, 6, regions=[1])
    found = extractor(maps, torch.tensor([[0, 900, 900, 950, 950.0]]))
    assert torch.equal(found[0, :, 0, 0], extractor.reductions[0].bias)
    assert not any(gradient.any() for gradient in torch.autograd.grad(found.sum(), maps))


@pytest.mark.parametrize("settings", [dict(skip=[3, 2]), dict(skip=[4] * 4), dict(level_gains=[1])])
def test_wiring_that_does_not_fit(settings):
    with pytest.raises(UserError, match="skip|level_gains"):
        MultiPathRoIExtractor(STRIDES, WIDTHS, 6, **settings)
