"""Truncated SVD of a box head's fully connected layers."""

from collections.abc import Mapping
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

_OUTPUT_LAYERS = ("fc_cls", "fc_reg")


@MODELS.register_module("LowRankHead")
def with_low_rank_layers(wraps: Mapping, ranks: Mapping[str, int], **settings: Any) -> nn.Module:
    """The box head ``wraps``, with each named layer as two: to its rank, and on to its outputs."""
    head = MODELS.build({**settings, **wraps})
    for name, rank in ranks.items():
        layer = head.get_submodule(name)
        parent, _, child = name.rpartition(".")
        down = nn.Linear(layer.in_features, rank, bias=False)
        up = nn.Linear(rank, layer.out_features, bias=layer.bias is not None)
        setattr(head.get_submodule(parent), child, nn.Sequential(down, up))
    return head


def hidden_layers(head: nn.Module) -> dict[str, nn.Linear]:
    """The fully connected layers before a box head's classifier and regressor."""
    return {
        name: layer
        for name, layer in head.named_modules()
        if type(layer) is nn.Linear and not name.startswith((*_OUTPUT_LAYERS, "implicit"))
    }


@torch.no_grad()
def factorise(layer: nn.Linear, rank: int) -> dict[str, Tensor]:
    """The state of the two layers, Σ·Vᵀ and U, whose product is closest to ``layer``.

    U comes from the eigenvectors of W·Wᵀ, which for fc6 is far quicker than an SVD of W.
    """
    weight = layer.weight
    left = torch.linalg.eigh((weight @ weight.T).double()).eigenvectors
    left = left[:, -rank:].flip(1).to(weight.dtype)
    bias = {} if layer.bias is None else {"1.bias": layer.bias.data}
    return {"0.weight": left.T @ weight, "1.weight": left.contiguous(), **bias}
