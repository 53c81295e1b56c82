"""Learning BatchNorm and SiLU as one operation, which on a GPU saves passes over memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import has_torch_function

from mmunified.ops.triton_support import has_triton


class _NormSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d) -> Tensor:
        from mmunified.ops import norm_silu_kernels  # Triton comes only with CUDA builds.

        rows = _as_rows(x).contiguous()
        y, statistics = norm_silu_kernels.forward(rows, weight, bias, norm)
        ctx.save_for_backward(rows, weight, bias, statistics)
        return _like(y, x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        from mmunified.ops import norm_silu_kernels

        rows, weight, bias = norm_silu_kernels.backward(_as_rows(upstream), *ctx.saved_tensors)
        return _like(rows, upstream), weight, bias, None


def _as_rows(x: Tensor) -> Tensor:
    """(N·H·W, C), with adjacent channels. A concatenation's gradient has gaps between its rows."""
    rows = x.permute(0, 2, 3, 1).flatten(0, 2)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _like(rows: Tensor, x: Tensor) -> Tensor:
    return rows.unflatten(0, x[:, 0].shape).permute(0, 3, 1, 2)


def norm_silu(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    """``F.silu(norm(x))`` in training, channels last."""
    is_lone = x[:, 0].numel() < 2  # PyTorch refuses that, and says why.
    if is_lone or has_torch_function((x,)):  # CPC replaces F.batch_norm, so that it does not leak.
        return F.silu(nn.BatchNorm2d.forward(norm, x))
    return _NormSilu.apply(x, norm.weight, norm.bias, norm)


def _can_fuse(norm: Any, activation: nn.Module) -> bool:
    if type(norm) is not nn.BatchNorm2d or type(activation) is not nn.SiLU:
        return False
    is_usual = norm.affine and norm.track_running_stats and norm.momentum is not None
    return is_usual and norm.training and has_triton(norm.weight.device)


@contextmanager
def fusing(network: nn.Module) -> Iterator[None]:
    """Within it, each learning BatchNorm that a SiLU follows does the work of both."""
    sequences = [one for one in network.modules() if type(one) is nn.Sequential]
    pairs: Any = [pair for one in sequences for pair in pairwise(one) if _can_fuse(*pair)]
    for norm, activation in pairs:
        norm.forward, activation.forward = partial(norm_silu, norm), lambda x: x
    try:
        yield
    finally:
        for norm, activation in pairs:
            del norm.forward, activation.forward
