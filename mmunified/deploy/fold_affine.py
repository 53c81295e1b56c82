"""Constant maps of the channels, and how a convolution or linear layer absorbs one.

Shapes: a layer's weight is (O, C/G, *kernel), for C inputs, O outputs and G groups.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmunified.implicit import ImplicitKnowledge


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


class Affine(nn.Module):
    """scale ⊙ x + shift over the channels of x, (N, C, ...). A matrix ``scale`` mixes them."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", _widened(scale))
        self.register_buffer("shift", _widened(shift))
        self.mixes = scale.dim() == 2
        self.scales, self.shifts = bool((scale != 1).any()), bool(shift.any())

    @staticmethod
    def of_knowledge(knowledge: ImplicitKnowledge) -> "Affine":
        g = knowledge.value()
        if knowledge.operator == "concatenate":
            return Concatenation(g)
        if knowledge.operator == "multiply":
            return Affine(g, torch.zeros_like(g))
        return Affine(torch.ones_like(g), g)

    @staticmethod
    def of_batch_norm(norm: Any) -> "Affine":
        scale = (_widened(norm.running_var) + norm.eps).rsqrt()
        if norm.weight is not None:
            scale = scale * norm.weight
        return Affine(scale, (0 if norm.bias is None else norm.bias) - scale * norm.running_mean)

    def forward(self, x: Tensor) -> Tensor:
        if self.mixes:
            return F.conv2d(x, self.scale[..., None, None].to(x.dtype), self.shift.to(x.dtype))
        shape = (-1, *[1] * (x.dim() - 2))
        if not self.scales:
            return (x + self.shift.view(shape)).to(x.dtype)
        if not self.shifts:
            return (x * self.scale.view(shape)).to(x.dtype)
        return torch.addcmul(self.shift.view(shape), x, self.scale.view(shape)).to(x.dtype)


class Concatenation(Affine):
    """[g, x], which is the matrix [0; I] and the shift [g; 0]."""

    def __init__(self, g: Tensor) -> None:
        zeros = torch.zeros_like(g)
        super().__init__(torch.cat([zeros.diag(), (zeros + 1).diag()]), torch.cat([g, zeros]))

    def forward(self, x: Tensor) -> Tensor:
        g = self.shift[: x.shape[1]].view(-1, *[1] * (x.dim() - 2))
        return torch.cat([g.to(x.dtype).expand_as(x), x], dim=1)


def can_absorb_after(layer: Any, affine: Affine) -> bool:
    """Whether ``affine(layer(x))`` is one layer of the same cost."""
    return not isinstance(affine, Concatenation) and _keeps_groups(layer, affine)


def can_absorb_before(layer: Any, affine: Affine) -> bool:
    """Whether ``layer(affine(x))`` is one layer. Padded zeros would miss the shift."""
    return _keeps_groups(layer, affine) and not (affine.shifts and _pads_with_zeros(layer))


def _keeps_groups(layer: Any, affine: Affine) -> bool:
    return not affine.mixes or getattr(layer, "groups", 1) == 1


def _pads_with_zeros(layer: Any) -> bool:
    if isinstance(layer, nn.Linear) or layer.padding_mode != "zeros":
        return False
    pads_by_itself = type(layer).__name__ in ("Conv2dSame", "Conv2dAdaptivePadding")
    return pads_by_itself or layer.padding not in ("valid", (0,), (0, 0), (0, 0, 0))


def absorb_after(layer: Any, affine: Affine) -> nn.Module:
    """A new layer that computes ``affine(layer(x))``."""
    scale = affine.scale if affine.mixes else affine.scale[:, None]
    apply = torch.matmul if affine.mixes else torch.mul
    weight = apply(scale, _widened(layer.weight).flatten(1)).view(layer.weight.shape)
    return _with_parameters(layer, weight, apply(scale, _bias(layer)[:, None])[:, 0] + affine.shift)


def absorb_before(layer: Any, affine: Affine) -> nn.Module:
    """A new layer that computes ``layer(affine(x))``."""
    groups, (outputs, inputs, *kernel) = getattr(layer, "groups", 1), layer.weight.shape
    weight = _widened(layer.weight).reshape(groups, outputs // groups, inputs, -1)
    bias = _bias(layer) + (weight * affine.shift.view(groups, 1, -1, 1)).sum((2, 3)).flatten()
    weight = (
        affine.scale.T @ weight if affine.mixes else weight * affine.scale.view(groups, 1, -1, 1)
    )
    return _with_parameters(layer, weight.reshape(outputs, -1, *kernel), bias)


def _bias(layer: Any) -> Tensor:
    return _widened(layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias)


def _with_parameters(layer: Any, weight: Tensor, bias: Tensor) -> nn.Module:
    old, new = layer.weight, twin(layer)
    if weight.shape == old.shape:
        weight = torch.empty_like(old).copy_(weight)  # in the same type and memory format
    else:
        channels_last = old.dim() == 4 and old.stride(-1) != 1
        weight = weight.to(
            old, memory_format=torch.channels_last if channels_last else torch.contiguous_format
        )
        setattr(new, "in_features" if old.dim() == 2 else "in_channels", weight.shape[1])
    new.weight, new.bias = nn.Parameter(weight), nn.Parameter(bias.to(old.dtype))
    return new


def twin(module: nn.Module) -> Any:
    """A module with the same tensors and hooks, which can be given others by itself."""
    new = copy.copy(module)
    vars(new).update({k: v.copy() for k, v in vars(module).items() if isinstance(v, dict | set)})
    return new
