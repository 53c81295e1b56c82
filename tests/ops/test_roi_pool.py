import math

import pytest
import torch
import torchvision

from mmunified.ops import roi_pool
from mmunified.ops.roi_pool import pool_with_torchvision, roi_max_pool


def random_rois(seed, count, images=2, side=120):
    """Some lie outside the image, some are under a cell, and some end on half a cell."""
    generator = torch.Generator().manual_seed(seed)
    low = torch.rand(count, 2, generator=generator) * 1.6 * side - 0.4 * side
    boxes = torch.cat([low, low + side * torch.rand(count, 2, generator=generator) ** 3], 1)
    boxes[::2] = (boxes[::2] / 2).round() * 2
    return torch.cat([torch.randint(images, (count, 1), generator=generator), boxes], 1)


def pooled_and_gradient(pool, features, rois):
    features = features.clone().requires_grad_()
    pooled = pool(features, rois)
    weights = torch.randn(pooled.shape, generator=torch.Generator().manual_seed(0))
    return pooled, torch.autograd.grad(pooled, features, weights.to(pooled))[0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("threads", [1, 3])
def test_values_and_gradients_are_torchvisions(seed, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(roi_pool, "_VALUES_PER_THREAD", 1)
    torch.manual_seed(seed)
    features = torch.randint(-3, 4, (2, 19, 30, 23)).float()  # full of ties
    rois, size = random_rois(seed, 200), (7, 3, 6, 14)[seed]
    found = pooled_and_gradient(lambda x, r: roi_max_pool(x, r, size, 0.25), features, rois)
    wanted = pooled_and_gradient(
        lambda x, r: torchvision.ops.roi_pool(x, r, size, 0.25), features, rois
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_a_map_of_more_cells_than_16_bits_count():
    features = torch.rand(1, 2, 300, 300, generator=torch.Generator().manual_seed(0))
    rois = torch.tensor([[0, 200, 250, 299, 299.0]])
    found = pooled_and_gradient(lambda x, r: roi_max_pool(x, r, 7, 1), features, rois)
    wanted = pooled_and_gradient(lambda x, r: torchvision.ops.roi_pool(x, r, 7), features, rois)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def tiling_pool(features, rois, size=7, scale=0.25):
    def rounded(value):
        return int(math.copysign(math.floor(abs(value) + 0.5), value))

    def cuts(low, high):
        start = rounded(low * scale)
        length = max(rounded(high * scale) - start, 1)
        return [max(start + rounded(i * length / size), 0) for i in range(size + 1)]

    pooled = features.new_zeros(len(rois), features.shape[1], size, size)
    for roi, (image, x1, y1, x2, y2) in enumerate(rois.tolist()):
        rows, columns = cuts(y1, y2), cuts(x1, x2)
        for i in range(size):
            for j in range(size):
                cells = features[int(image), :, rows[i] : rows[i + 1], columns[j] : columns[j + 1]]
                if cells.numel():
                    pooled[roi, :, i, j] = cells.amax((1, 2))
    return pooled


@pytest.mark.parametrize("pool", [roi_max_pool, pool_with_torchvision])
def test_multipaths_rounding_tiles_the_region(pool):
    features = torch.randn(2, 3, 30, 23, generator=torch.Generator().manual_seed(0))
    rois = random_rois(0, 40)
    found = pooled_and_gradient(lambda x, r: pool(x, r, 7, 0.25, "multipath"), features, rois)
    torch.testing.assert_close(found, pooled_and_gradient(tiling_pool, features, rois))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("lowest", [0, -9])
def test_other_types_pool_at_float32_coordinates(dtype, lowest):
    torch.manual_seed(0)
    features = torch.randn(2, 8, 250, 250).clamp(min=lowest).to(dtype)
    rois = random_rois(1, 50, side=1000)
    wanted = torchvision.ops.roi_pool(features.float(), rois, 7, 0.25)
    found, gradient = pooled_and_gradient(lambda x, r: roi_max_pool(x, r, 7, 0.25), features, rois)
    assert found.dtype == gradient.dtype == dtype and torch.equal(found.float(), wanted)


def test_no_rois_and_wrong_ones():
    features = torch.rand(1, 4, 8, 8)
    pooled, gradient = pooled_and_gradient(
        lambda x, r: roi_max_pool(x, r, 7, 1), features, torch.zeros(0, 5)
    )
    assert pooled.shape == (0, 4, 7, 7) and not gradient.any()
    wild = torch.tensor([[0, math.nan, 0, 5, 5], [0, -math.inf, -1e30, math.inf, 1e30]])
    assert roi_max_pool(features, wild, 7, 1).isfinite().all()
    with pytest.raises(IndexError):
        roi_max_pool(features, torch.tensor([[1, 0, 0, 5, 5.0]]), 7, 1)
