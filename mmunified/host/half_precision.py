"""Keeps stock modules right under autocast."""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import BBoxHead, GenericRoIExtractor, SingleRoIExtractor
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from torch import Tensor, nn


def guard(model: nn.Module) -> None:
    """Adds hooks, which change no result in float32.

    mmdet's heads make their anchors and boxes in the type of their outputs, and its extractors cast
    RoIs to the type of the features. Near 1,000 pixels, bfloat16 counts in fours.
    """
    for module in model.modules():
        if isinstance(module, BaseDenseHead | BBoxHead):
            module.register_forward_hook(_widen_outputs)
        elif isinstance(module, SingleRoIExtractor | GenericRoIExtractor):
            module.register_forward_pre_hook(_widen_inputs)
        elif isinstance(module, nn.Conv2d) and _can_take_a_blank_column(module):
            module.register_forward_pre_hook(_avoid_one_column)


def _widened(values: Any) -> Any:
    if type(values) in (list, tuple):
        return type(values)(map(_widened, values))
    is_half = isinstance(values, Tensor) and values.is_floating_point() and values.itemsize < 4
    return values.float() if is_half else values


def _widen_outputs(module: nn.Module, inputs: tuple, outputs: Any) -> Any:
    return _widened(outputs)


def _widen_inputs(module: nn.Module, inputs: tuple) -> tuple:
    return _widened(inputs)


def _can_take_a_blank_column(conv: nn.Conv2d) -> bool:
    """Whether its output for a map of one column stays the same."""
    padded = conv.padding_mode == "zeros" and conv.padding[1] == conv.kernel_size[1] // 2 != 0
    return conv.stride[1] > 1 and conv.kernel_size[1] % 2 == 1 and conv.dilation[1] == 1 and padded


def _avoid_one_column(conv: nn.Module, inputs: tuple) -> tuple | None:
    """On a CPU in bfloat16, a strided convolution of such a map gets garbage weight gradients."""
    is_at_risk = torch.is_grad_enabled() and inputs[0].shape[-1] == 1
    return (F.pad(inputs[0], (0, 1)),) if is_at_risk else None
