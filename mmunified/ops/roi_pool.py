"""RoI max pooling with Fast R-CNN's rounding, which mmcv's ``RoIPool`` does not have.

Features are (N, C, H, W). RoIs are (R, 5): an image's index, then x1, y1, x2, y2 in input pixels.
P is the number of bins on a side.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor, nn

from mmunified.errors import UserError, check_choice
from mmunified.ops.cuda_graphs import wants_graphs
from mmunified.ops.triton_support import has_triton

ROUNDINGS = ("fast_rcnn", "multipath")
_VALUES_PER_THREAD = 2**19  # Fewer are done sooner than a thread starts.


def _round(values: Tensor) -> Tensor:
    """Halves go away from zero, as in C. ``torch.round`` takes them to even."""
    whole = values.trunc()
    return whole + (2 * (values - whole)).trunc()


def bin_edges(rois: Tensor, size: int, scale: float, rounding: str, shape: Any) -> Tensor:
    """(R, 4, P) int32: each bin's top, bottom, left and right, half open, in a map of ``shape``."""
    corners = _round(rois[:, 1:].float() * scale)
    steps = torch.arange(size + 1, device=rois.device)
    edges = []
    for axis, limit in zip((1, 0), shape, strict=True):
        start = corners[:, axis, None]
        length = corners[:, axis + 2, None] - start + (rounding == "fast_rcnn")
        cuts = steps * (length.clamp(min=1) / size)
        low, high = (cuts.floor(), cuts.ceil()) if rounding == "fast_rcnn" else [_round(cuts)] * 2
        edges += [(start + side).clamp(0, limit) for side in (low[:, :-1], high[:, 1:])]
    return torch.stack(edges, dim=1).nan_to_num().int()


def roi_max_pool(
    features: Tensor, rois: Tensor, size: int, scale: float, rounding: str = "fast_rcnn"
) -> Tensor:
    """(R, C, P, P): the largest value in each bin, or 0 in one that is empty.

    "fast_rcnn" bins overlap, and give the values and gradients of ``torchvision.ops.roi_pool``.
    "multipath" bins tile the region, so some are empty in a region of under P cells.
    """
    check_choice("rounding", rounding, ROUNDINGS)
    if features.is_cpu and not torch.onnx.is_in_onnx_export():
        bins = bin_edges(rois, size, scale, rounding, features.shape[2:])
        return _PoolOnCpu.apply(features, rois[:, 0].long(), bins, torch.is_grad_enabled())
    learns = features.requires_grad and torch.is_grad_enabled()
    is_plain = rounding == "fast_rcnn" and not learns and not torch.jit.is_tracing()
    if is_plain and wants_graphs(features.device) and has_triton(features.device):
        from mmunified.ops import roi_pool_triton

        return roi_pool_triton.pool(features, rois, size, scale)
    return pool_with_torchvision(features, rois, size, scale, rounding)


def pool_with_torchvision(
    features: Tensor, rois: Tensor, size: int, scale: float, rounding: str
) -> Tensor:
    """The same on any device. Its kernel takes RoIs in the features' type, so that is float32."""
    maps, rois = features.float(), rois.float()
    if rounding == "fast_rcnn":
        return torchvision.ops.roi_pool(maps, rois, size, scale).to(features.dtype)
    # Each bin is pooled as a region of its own.
    top, bottom, left, right = bin_edges(rois, size, scale, rounding, maps.shape[2:]).unbind(1)
    sides = left[:, None], top[..., None], right[:, None] - 1, bottom[..., None] - 1
    regions = torch.stack(torch.broadcast_tensors(rois[:, :1, None], *sides), dim=-1).flatten(0, 2)
    pooled = torchvision.ops.roi_pool(maps, regions, 1).flatten(1)
    pooled = pooled * (regions[:, 1:3] <= regions[:, 3:]).all(1, keepdim=True)
    return pooled.reshape(-1, size, size, maps.shape[1]).permute(0, 3, 1, 2).to(features.dtype)


def _in_threads(kernel: Callable[[int, int], None], count: int, values: int) -> None:
    """Calls ``kernel`` on ranges that cover ``count``, on as many threads as PyTorch may use."""
    threads = min(torch.get_num_threads(), values // _VALUES_PER_THREAD)
    if threads < 2:
        return kernel(0, count)
    ends = [count * part // threads for part in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(kernel, ends[:-1], ends[1:]))


class _PoolOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, images: Tensor, bins: Tensor, learns: bool) -> Tensor:
        from mmunified.ops import roi_pool_kernels  # numba is slow to import.

        if len(images) and not 0 <= images.min() <= images.max() < len(features):
            raise IndexError(f"A RoI names an image outside the batch of {len(features)}")
        maps = features.detach().permute(0, 2, 3, 1).contiguous()
        # numba has no 16-bit floats. After a ReLU, their bits have the same order as integers.
        as_integers = maps.element_size() == 2 and bool(maps.view(torch.int16).min() >= 0)
        wide = torch.promote_types(maps.dtype, torch.float32)
        array = (maps.view(torch.int16) if as_integers else maps.to(wide)).numpy()
        _, height, width, channels = array.shape
        shape = len(bins), bins.shape[2], bins.shape[2], channels
        # NumPy asks for huge pages, which makes first writing a large array several times faster.
        pooled, winners = np.empty(shape, array.dtype), None
        if learns and features.requires_grad:
            winners = np.empty(shape, np.uint16 if height * width <= 2**16 else np.uint32)
        ctx.regions = images.numpy(), bins.numpy()
        ctx.winners, ctx.shape, ctx.wide = winners, array.shape, wide
        order = roi_pool_kernels.by_place(*ctx.regions, height, width)
        kernel = partial(roi_pool_kernels.pool, array, *ctx.regions, order, pooled, winners)
        _in_threads(kernel, len(order), pooled.size)
        result = torch.from_numpy(pooled)
        result = result.view(features.dtype) if as_integers else result.to(features.dtype)
        return result.permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from mmunified.ops import roi_pool_kernels

        values = gradient.permute(0, 2, 3, 1).to(ctx.wide).contiguous().numpy()
        count, height, width, channels = ctx.shape
        sums = np.zeros((count, height * width, channels), values.dtype)
        kernel = partial(roi_pool_kernels.unpool, values, *ctx.regions, ctx.winners, sums)
        _in_threads(kernel, channels, values.size)
        maps = torch.from_numpy(sums).view(ctx.shape).permute(0, 3, 1, 2)
        return maps.to(gradient.dtype), None, None, None


class RoIMaxPool(nn.Module):
    """``roi_max_pool`` with the interface of mmcv's RoI layers."""

    def __init__(self, output_size: int, spatial_scale: float, rounding: str = "fast_rcnn") -> None:
        super().__init__()
        check_choice("rounding", rounding, ROUNDINGS)
        if not isinstance(output_size, int):
            raise UserError(f"output_size={output_size}: give one number, the bins on a side")
        self.output_size = output_size, output_size
        self.spatial_scale, self.rounding = spatial_scale, rounding

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return roi_max_pool(features, rois, self.output_size[0], self.spatial_scale, self.rounding)
