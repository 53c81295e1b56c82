"""Keeps weights in the precision and layout that they are used in.

Left alone, autocast converts each weight at every call, and oneDNN rearranges it. The oneDNN
operators here are those that ``torch.compile`` emits, without its minutes of compiling.
"""

from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from mmunified.host.precision import MixedPrecisionModel, fastest_dtype

_FUSED_ACTIVATIONS = {nn.SiLU: "swish", nn.ReLU: "relu"}
_NARROWING = Lock()  # Threads may share a model.


def pack_when_used(model: MixedPrecisionModel) -> None:
    """Each convolution and linear layer takes its final form at its first call.

    The model must be folded, channels last and on its device. No tensor is changed in place.
    """
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    device, dtype = model.test_setting()
    with_onednn = device.type == "cpu" and on_x86 and torch.backends.mkldnn.is_available()
    with_onednn &= dtype in (torch.float32, fastest_dtype(device))
    parent: Any
    for parent in list(model.modules()):
        for name, layer in parent._modules.items():
            if type(layer) in _PACKED and _pads_plainly(layer):
                layer.narrowing = layer.register_forward_pre_hook(_narrow)
                if with_onednn:
                    layer.__class__ = _PACKED[type(layer)]
                    layer.activation = _take_activation(parent, name)


def _pads_plainly(layer: Any) -> bool:
    return isinstance(layer, nn.Linear) or (
        layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
    )


def _take_activation(parent: nn.Module, name: str) -> str:
    """Removes the activation after a layer in a sequence, and returns oneDNN's name for it."""
    names = list(parent._modules) if type(parent) is nn.Sequential else [name]
    for later in names[names.index(name) + 1 :]:
        kind: Any = type(parent._modules[later])
        if kind in _FUSED_ACTIVATIONS:
            parent._modules[later] = nn.Identity()
        if kind is not nn.Identity:
            return _FUSED_ACTIVATIONS.get(kind, "none")
    return "none"


def _narrow(layer: Any, inputs: tuple) -> None:
    """Heads that must stay in float32 turn autocast off, which shows only in a call."""
    with _NARROWING:
        if (handle := layer.narrowing) is None:
            return
        for name, tensor in list(layer.named_parameters()):
            probe = tensor.new_zeros(1, 1)
            setattr(layer, name, nn.Parameter(tensor.to(torch.mm(probe, probe).dtype), False))
        handle.remove()  # last, so that other threads wait until here
        layer.narrowing = None


class _Packed(nn.Module):
    activation: str
    weight: Tensor

    def __getstate__(self) -> dict:
        """A packed weight cannot be copied or pickled, so a copy packs its own."""
        weight = nn.Parameter(self.weight.to_dense(), False)
        return {**vars(self), "_parameters": {**self._parameters, "weight": weight}}


class _PackedConv2d(_Packed, nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        geometry = self.padding, self.stride, self.dilation, self.groups
        if not (weight := self.weight).is_mkldnn:
            packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)
            self.weight = weight = nn.Parameter(packed, False)
        return torch.ops.mkldnn._convolution_pointwise(
            x.to(weight.dtype), weight, self.bias, *geometry, self.activation, [], ""
        )


class _PackedLinear(_Packed, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not (weight := self.weight).is_mkldnn:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight)
            self.weight = weight = nn.Parameter(packed, False)
        return torch.ops.mkldnn._linear_pointwise(
            x.to(weight.dtype), weight, self.bias, self.activation, [], ""
        )


_PACKED: dict[type, type] = {nn.Conv2d: _PackedConv2d, nn.Linear: _PackedLinear}
