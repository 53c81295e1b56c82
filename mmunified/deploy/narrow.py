"""Keeps weights in the precision that they are used in. Autocast converts them at every call."""

import torch
from torch import nn


def narrow_when_used(model: nn.Module) -> None:
    """Each convolution and linear layer takes autocast's type, if that is on at its first call."""
    for layer in model.modules():
        if type(layer) in (nn.Conv2d, nn.Linear):
            _narrow_at_first_call(layer)


def _narrow_at_first_call(layer: nn.Module) -> None:
    def narrow(layer: nn.Module, inputs: tuple) -> None:
        hook.remove()
        probe = next(layer.parameters()).new_zeros(1, 1)
        layer.to(torch.mm(probe, probe).dtype)

    hook = layer.register_forward_pre_hook(narrow)
