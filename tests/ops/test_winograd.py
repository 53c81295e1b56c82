"""Winograd's convolution, against PyTorch's own in float64."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mmunified.ops import winograd


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def check(count, inputs, outputs, height, width, biased=True):
    draw = torch.Generator().manual_seed(height * width)
    x = torch.randn(count, inputs, height, width, generator=draw)
    weight = torch.randn(outputs, inputs, 3, 3, generator=draw) / (9 * inputs) ** 0.5
    bias = torch.randn(outputs, generator=draw) * biased
    found = winograd.convolve(x, winograd.transformed(weight), bias if biased else None)
    wanted = F.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    assert_close(found, wanted.float(), atol=1e-4, rtol=0)  # Outputs have unit variance.


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 3), *[st.integers(1, 19)] * 4, st.booleans())
def test_any_shape_gives_the_convolution(count, inputs, outputs, height, width, biased):
    check(count, inputs, outputs, height, width, biased)


@pytest.mark.legacy
def test_bands_may_start_within_an_image_and_callers_may_overlap(threads):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda width: check(3, 160, 72, 45, width), (49, 50, 52)))


def test_a_callers_autocast_does_not_narrow_it():
    with torch.autocast("cpu", torch.bfloat16):
        check(1, 8, 8, 9, 9)


@pytest.mark.parametrize(
    ("channels", "side", "pays"),
    [(128, 80, True), (512, 20, True), (512, 10, False), (32, 320, False), (64, 20, False)],
)
def test_it_pays_on_wide_maps_of_some_size(channels, side, pays):
    weight, x = torch.empty(channels, channels, 3, 3), torch.empty(0, channels, side, side)
    assert winograd.pays(weight, x) == pays
    assert not winograd.pays(weight.bfloat16(), x)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_it_leaves_pytorchs_threads_alone_and_runs_in_a_worker_with_no_cache():
    program = """
import numba.core.caching
import torch
from mmunified.ops import winograd

def total(_):
    return winograd.convolve(torch.ones(1, 1, 8, 8), weight, None).sum()

numba.core.caching.CacheImpl._locator_classes = []  # as if no folder could be written
torch.set_num_threads(3)
weight = winograd.transformed(torch.ones(1, 1, 3, 3))
forking = dict(num_workers=1, multiprocessing_context="fork")
loader = torch.utils.data.DataLoader([0], collate_fn=total, **forking)
print(round(float(total(0))), torch.get_num_threads(), *(round(float(one)) for one in loader))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=200)
    assert printed.split() == [str(22**2), "3", str(22**2)]
