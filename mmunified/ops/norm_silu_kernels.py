"""Triton kernels for ``norm_silu``. Values are (R, C): a row for each pixel of the batch.

A program takes a tile of channels. Sums over the rows are made in P parts, and then added up.
``statistics`` is (2, C): each channel's mean, and the inverse of its deviation.
"""

# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_VALUES = 4096
_PROGRAMS = 512  # of a sum, which keeps a large GPU's memory busy

kernel = triton.jit(do_not_specialize=["rows", "parts"])


@triton.jit
def _tile(number, rows, width, HIGH: tl.constexpr, WIDE: tl.constexpr):
    row = (number * HIGH + tl.arange(0, HIGH)).to(tl.int64)[:, None]
    channel = (tl.program_id(1) * WIDE + tl.arange(0, WIDE))[None, :]
    return row, channel, (row < rows) & (channel < width)


@triton.jit
def _normalised(x, statistics, weight, bias, row, channel, inside, width):
    """The standardised values, the activation's input, and the latter's slope in the values."""
    own = channel < width
    values = tl.load(x + row * width + channel, inside, 0).to(tl.float32)
    inverse, gain = tl.load(statistics + width + channel, own, 0), tl.load(weight + channel, own, 0)
    standard = (values - tl.load(statistics + channel, own, 0)) * inverse
    return standard, standard * gain + tl.load(bias + channel, own, 0), gain * inverse


@triton.jit
def _through_silu(upstream, z, inside):
    sigmoid = tl.sigmoid(z)
    return tl.load(upstream, inside, 0).to(tl.float32) * sigmoid * (1 + z * (1 - sigmoid))


@triton.jit
def _store_part(sums, first, second, width, WIDE: tl.constexpr):
    channel = tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    place = sums + 2 * tl.program_id(0) * width + channel
    tl.store(place, tl.sum(first, 0), channel < width)
    tl.store(place + width, tl.sum(second, 0), channel < width)


@kernel
def _moments(x, sums, rows, width, parts, HIGH: tl.constexpr, WIDE: tl.constexpr):
    """About the first row, so that a large mean does not swamp the variance."""
    first, second = tl.zeros((HIGH, WIDE), tl.float32), tl.zeros((HIGH, WIDE), tl.float32)
    for number in range(tl.program_id(0), tl.cdiv(rows, HIGH), parts):
        row, channel, inside = _tile(number, rows, width, HIGH, WIDE)
        origin = tl.load(x + channel, channel < width, 0).to(tl.float32)
        values = tl.load(x + row * width + channel, inside, 0).to(tl.float32)
        values = tl.where(inside, values - origin, 0.0)
        first += values
        second += values * values
    _store_part(sums, first, second, width, WIDE)


@kernel
def _update(x, sums, statistics, means, variances, rows, width, momentum, eps, WIDE: tl.constexpr):
    channel = tl.program_id(0) * WIDE + tl.arange(0, WIDE)
    own = channel < width
    offset = tl.load(sums + channel, own) / rows
    variance = tl.maximum(
        tl.load(sums + width + channel, own) / rows - offset * offset, 0.0, tl.PropagateNan.ALL
    )
    mean = tl.load(x + channel, own).to(tl.float32) + offset
    tl.store(statistics + channel, mean, own)
    tl.store(statistics + width + channel, 1 / tl.sqrt(variance + eps), own)
    unbiased = variance * rows / (rows - 1)
    old_mean, old_variance = tl.load(means + channel, own), tl.load(variances + channel, own)
    tl.store(means + channel, old_mean + momentum * (mean - old_mean), own)
    tl.store(variances + channel, old_variance + momentum * (unbiased - old_variance), own)


@kernel
def _activate(x, statistics, weight, bias, y, rows, width, HIGH: tl.constexpr, WIDE: tl.constexpr):
    row, channel, inside = _tile(tl.program_id(0), rows, width, HIGH, WIDE)
    _, z, _ = _normalised(x, statistics, weight, bias, row, channel, inside, width)
    tl.store(y + row * width + channel, z * tl.sigmoid(z), inside)


@kernel
def _weight_gradients(
    x,
    statistics,
    weight,
    bias,
    upstream,
    stride,
    sums,
    rows,
    width,
    parts,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
):
    first, second = tl.zeros((HIGH, WIDE), tl.float32), tl.zeros((HIGH, WIDE), tl.float32)
    for number in range(tl.program_id(0), tl.cdiv(rows, HIGH), parts):
        row, channel, inside = _tile(number, rows, width, HIGH, WIDE)
        standard, z, slope = _normalised(x, statistics, weight, bias, row, channel, inside, width)
        gradient = _through_silu(upstream + row * stride + channel, z, inside)
        first += gradient * standard
        second += gradient
    _store_part(sums, first, second, width, WIDE)


@kernel
def _value_gradients(
    x,
    statistics,
    weight,
    bias,
    upstream,
    stride,
    sums,
    result,
    rows,
    width,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
):
    row, channel, inside = _tile(tl.program_id(0), rows, width, HIGH, WIDE)
    standard, z, slope = _normalised(x, statistics, weight, bias, row, channel, inside, width)
    gradient = _through_silu(upstream + row * stride + channel, z, inside)
    by_gain = tl.load(sums + channel, channel < width) / rows
    by_bias = tl.load(sums + width + channel, channel < width) / rows
    tl.store(
        result + row * width + channel, slope * (gradient - by_bias - standard * by_gain), inside
    )


def _tiling(x: Tensor) -> tuple[tuple[int, int], int, tuple[int, int]]:
    """The tiles down and across, the parts of a sum, and a tile's rows and channels."""
    wide = 32 if x.shape[1] % 64 else 64
    tile = _TILE_VALUES // wide, wide
    down, across = (triton.cdiv(side, step) for side, step in zip(x.shape, tile, strict=True))
    return (down, across), min(down, triton.cdiv(_PROGRAMS, across)), tile


def forward(x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """The activations and ``statistics``. It also updates the running statistics of ``norm``."""
    (grid, parts, tile), width = _tiling(x), x.shape[1]
    sums, statistics = weight.new_empty(parts, 2, width), weight.new_empty(2, width)
    _moments[parts, grid[1]](x, sums, *x.shape, parts, *tile)
    running = norm.running_mean, norm.running_var
    _update[grid[1:]](
        x, sums.sum(0), statistics, *running, *x.shape, norm.momentum, norm.eps, tile[1]
    )
    norm.num_batches_tracked += 1
    y = torch.empty_like(x)
    _activate[grid](x, statistics, weight, bias, y, *x.shape, *tile)
    return y, statistics


def backward(
    upstream: Tensor, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of ``x``, ``weight`` and ``bias``."""
    grid, parts, tile = _tiling(x)
    given = x, statistics, weight, bias, upstream, upstream.stride(0)
    sums, result = weight.new_empty(parts, 2, x.shape[1]), torch.empty_like(x)
    _weight_gradients[parts, grid[1]](*given, sums, *x.shape, parts, *tile)
    sums = sums.sum(0)
    _value_gradients[grid](*given, sums, result, *x.shape, *tile)
    return result, sums[0], sums[1]
