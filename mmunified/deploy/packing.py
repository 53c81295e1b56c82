"""Keeps weights in the precision and layout that they are used in.

Left alone, autocast converts each weight at every call, and oneDNN rearranges it. The oneDNN
operators here are those that ``torch.compile`` emits, without its minutes of compiling.
"""

from threading import Lock
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmunified.host.precision import MixedPrecisionModel, fastest_dtype
from mmunified.ops import winograd

_FUSED_ACTIVATIONS = {nn.SiLU: "swish", nn.ReLU: "relu"}
_ACTIVATE: dict[str, Any] = {"swish": F.silu, "relu": F.relu}
_WINOGRAD = (3, 3), (1, 1), (1, 1), (1, 1), 1  # kernel, padding, stride, dilation and groups
_NARROWING = Lock()  # Threads may share a model.


def pack_when_used(model: MixedPrecisionModel) -> None:
    """Each convolution and linear layer takes its final form at its first call.

    The model must be folded, channels last and on its device. No tensor is changed in place.
    """
    forms = _FORMS.get(torch.backends.cpu.get_cpu_capability(), {})
    device, dtype = model.test_setting()
    with_onednn = device.type == "cpu" and bool(forms) and torch.backends.mkldnn.is_available()
    with_onednn &= dtype in (torch.float32, fastest_dtype(device))
    parent: Any
    for parent in list(model.modules()):
        for name, layer in parent._modules.items():
            if type(layer) in (nn.Conv2d, nn.Linear) and _pads_plainly(layer):
                layer.narrowing = layer.register_forward_pre_hook(_narrow)
                if with_onednn:
                    layer.__class__ = forms[type(layer)]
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


class _OneDnnConv2d(nn.Conv2d):
    activation: str

    def _geometry(self) -> tuple:
        return self.padding, self.stride, self.dilation, self.groups

    def _pack(self, weight: Tensor, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *self._geometry(), x.shape)

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(
            x.to(weight.dtype), weight, self.bias, *self._geometry(), self.activation, [], ""
        )


class _PackedConv2d(_Packed, _OneDnnConv2d):
    def forward(self, x: Tensor) -> Tensor:
        if not (weight := self.weight).is_mkldnn:
            self.weight = weight = nn.Parameter(self._pack(weight, x), False)
        return self._convolve(x, weight)


class _Avx2Conv2d(_OneDnnConv2d):
    """Keeps its plain weight, and packs it again when the input's shape changes.

    With AVX2, oneDNN's layout depends on that shape. Given a weight in another of its layouts, it
    converts it at each call, which takes many times longer than the convolution.
    """

    packed: tuple[Any, Any] = None, None  # the last input's shape, and the weight for it
    transformed: Tensor | None = None

    def __getstate__(self) -> dict:
        return {k: v for k, v in vars(self).items() if k not in ("packed", "transformed")}

    def forward(self, x: Tensor) -> Tensor:
        if (self.kernel_size, *self._geometry()) == _WINOGRAD and winograd.pays(self.weight, x):
            return self._by_winograd(x.to(self.weight.dtype))
        shape, weight = self.packed
        if shape != x.shape:
            weight = self._pack(self.weight, x)
            self.packed = x.shape, weight
        return self._convolve(x, weight)

    def _by_winograd(self, x: Tensor) -> Tensor:
        if self.transformed is None:
            self.transformed = winograd.transformed(self.weight)
        y = winograd.convolve(x, self.transformed, self.bias)
        return y if self.activation == "none" else _ACTIVATE[self.activation](y, inplace=True)


class _PackedLinear(_Packed, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not (weight := self.weight).is_mkldnn:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight)
            self.weight = weight = nn.Parameter(packed, False)
        return torch.ops.mkldnn._linear_pointwise(
            x.to(weight.dtype), weight, self.bias, self.activation, [], ""
        )


_FORMS: dict[str, dict[type, type]] = {
    "AVX2": {nn.Conv2d: _Avx2Conv2d, nn.Linear: _PackedLinear},
    "AVX512": {nn.Conv2d: _PackedConv2d, nn.Linear: _PackedLinear},
}
