"""RoI max pooling of channels-last maps on a GPU, with Fast R-CNN's rounding and no gradient."""

# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHANNELS, _COLUMNS = 64, 4  # that a program reads at once


@triton.jit
def _rounded(value):
    whole = value.to(tl.int32)
    return whole + (2 * (value - whole)).to(tl.int32)


@triton.jit
def _edges(corners, scale, number, limit, SIZE: tl.constexpr):
    """One bin's of ``bin_edges``, whose dozens of launches would take longer than the pooling."""
    start, end = _rounded(tl.load(corners) * scale), _rounded(tl.load(corners + 2) * scale)
    step = tl.div_rn(tl.maximum(end - start + 1, 1).to(tl.float32), SIZE * 1.0)
    low = start + tl.floor(number * step).to(tl.int32)
    high = start + tl.ceil((number + 1) * step).to(tl.int32)
    return tl.minimum(tl.maximum(low, 0), limit), tl.minimum(tl.maximum(high, 0), limit)


@triton.jit(do_not_specialize=["height", "width"])
def _pool(
    maps, rois, pooled, height, width, channels, scale,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    cell = tl.program_id(0)
    roi = rois + 5 * (cell // (SIZE * SIZE))
    top, bottom = _edges(roi + 2, scale, cell // SIZE % SIZE, height, SIZE)
    left, right = _edges(roi + 1, scale, cell % SIZE, width, SIZE)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    first_row = tl.load(roi).to(tl.int64) * height
    best = tl.full((COLUMNS, CHANNELS), -float("inf"), tl.float32)
    for row in range(top, bottom):
        for start in range(left, right, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[:, None]
            place = maps + ((first_row + row) * width + column) * channels + channel[None, :]
            inside = (column < right) & (channel[None, :] < channels)
            best = tl.maximum(best, tl.load(place, inside, -float("inf")).to(tl.float32))
    largest = tl.where((top < bottom) & (left < right), tl.max(best, 0), 0.0)
    tl.store(pooled + cell.to(tl.int64) * channels + channel, largest, channel < channels)


def pool(features: Tensor, rois: Tensor, size: int, scale: float) -> Tensor:
    maps = features.permute(0, 2, 3, 1).contiguous()
    pooled = maps.new_empty(len(rois), size, size, maps.shape[3])
    grid = len(rois) * size * size, triton.cdiv(maps.shape[3], _CHANNELS)
    tensors, tile = (maps, rois.float().contiguous(), pooled), (_CHANNELS, _COLUMNS)
    with torch.cuda.device_of(maps):
        _pool[grid](*tensors, *maps.shape[1:], float(scale), size, *tile, num_warps=1)
    return pooled.permute(0, 3, 1, 2)
