"""Our Triton kernels against PyTorch's and torchvision's, on a GPU and in Triton's interpreter."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from mmunified.cpc.batch_norm import ReferenceStatistics
from mmunified.ops.norm_silu import norm_silu


def check_norm_silu(device, dtype, shape, tolerance, mean=0.0):
    torch.manual_seed(0)
    width = shape[1]
    norm = nn.BatchNorm2d(width, eps=1e-3, momentum=0.03)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    reference, norm = copy.deepcopy(norm).double(), norm.to(device)
    x = (2 * torch.randn(shape) + mean).to(dtype).contiguous(memory_format=torch.channels_last)
    wider = torch.randn(shape[0], 2 * width, *shape[2:]).to(dtype)
    wider = wider.contiguous(memory_format=torch.channels_last)

    def outcome(function, layer, x, wider):
        y = function(layer, x.requires_grad_())
        gradients = torch.autograd.grad(y, [x, layer.weight, layer.bias], wider[:, width:])
        return [y, *gradients, *layer.buffers()]

    wanted = outcome(lambda layer, x: F.silu(layer(x)), reference, x.double(), wider.double())
    found = outcome(norm_silu, norm, x.to(device), wider.to(device))
    assert found[0].dtype == dtype and found[0].stride() == x.stride()
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.cpu().double() - theirs).norm() < tolerance * theirs.double().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 24, 5, 7), (3, 64, 33, 20), (8, 320, 80, 80)], ids=str)
@pytest.mark.parametrize(
    "dtype, tolerance", [(torch.float32, 1e-5), (torch.float16, 5e-4), (torch.bfloat16, 4e-3)]
)
def test_norm_silu(shape, dtype, tolerance):
    check_norm_silu("cuda", dtype, shape, tolerance)


def test_norm_silu_keeps_cpcs_reference_statistics():
    torch.manual_seed(0)
    x = torch.randn(6, 4, 3, 3)
    with ReferenceStatistics(2):
        found = norm_silu(nn.BatchNorm2d(4), x)
    variance, mean = torch.var_mean(x[-2:], (0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close(found, F.silu((x - mean) / (variance + 1e-5).sqrt()))


def check_pooling(device, dtype, count, channels):
    from mmunified.ops.roi_pool_triton import pool

    torch.manual_seed(0)
    maps = torch.randn(2, channels, 23, 31).to(dtype)
    # Some are outside the map, some turned over, and many on a half.
    low, sides = torch.randint(-40, 130, (count, 2)), torch.randint(-5, 110, (count, 2))
    rois = torch.cat([torch.randint(2, (count, 1)), low, low + sides], 1).float()
    wanted = torchvision.ops.roi_pool(maps.float(), rois, 7, 0.25).to(dtype)
    assert pool(maps.to(device), rois.to(device), 7, 0.25).cpu().equal(wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("count, channels", [(0, 8), (3000, 8), (300, 200)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_pooling(count, channels, dtype):
    check_pooling("cuda", dtype, count, channels)


def test_in_tritons_interpreter():
    """The interpreter is chosen when the kernels are imported."""
    pytest.importorskip("triton", "3.6")
    subprocess.run(
        [sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


if __name__ == "__main__":
    check_norm_silu("cpu", torch.float32, (2, 24, 5, 7), 1e-5)
    check_norm_silu("cpu", torch.float32, (3, 128, 9, 8), 1e-4, mean=1000.0)
    check_pooling("cpu", torch.float32, 12, 8)
