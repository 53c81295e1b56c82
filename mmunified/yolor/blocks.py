"""The building blocks of YOLOR's backbone and neck. All take and return (N, C, H, W) maps."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmunified.errors import check_choice
from mmunified.yolor.variants import Variant

_ACTIVATIONS = {"SiLU": nn.SiLU, "Mish": nn.Mish, "ReLU": nn.ReLU}


def _norm_and_activation(variant: Variant, channels: int) -> OrderedDict[str, nn.Module]:
    check_choice("activation", variant.activation, _ACTIVATIONS)
    return OrderedDict(
        bn=nn.BatchNorm2d(channels, eps=1e-3 if variant.paper_branch else 1e-4, momentum=0.03),
        # In place, SiLU and Mish would first copy their input for the backward pass.
        activate=_ACTIVATIONS[variant.activation](inplace=variant.activation == "ReLU"),
    )


def unit(
    variant: Variant, in_channels: int, channels: int, kernel: int = 1, stride: int = 1
) -> nn.Sequential:
    """Convolution, BatchNorm and activation, with PyTorch's default initialisation."""
    conv = nn.Conv2d(in_channels, channels, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, **_norm_and_activation(variant, channels)))


def concatenate(maps: list[Tensor]) -> Tensor:
    """Joins channels. Each map's gradient is made dense: a CPU cannot vectorise a strided one."""
    for x in maps:
        if x.requires_grad and x.is_cpu and x.is_contiguous(memory_format=torch.channels_last):
            x.register_hook(lambda grad: grad.contiguous(memory_format=torch.channels_last))
    return torch.cat(maps, dim=1)


class ReOrg(nn.Module):
    """Moves each 2×2 cell into channels, rows varying fastest: not ``pixel_unshuffle``'s order."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], dim=1)


class Bottleneck(nn.Module):
    """A 1×1 unit to ``hidden`` channels, then a 3×3 unit."""

    def __init__(self, variant: Variant, channels: int, hidden: int, residual: bool) -> None:
        super().__init__()
        self.pointwise = unit(variant, channels, hidden)
        self.spatial = unit(variant, hidden, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.spatial(self.pointwise(x))
        return x + y if self.residual else y


class PooledDown(nn.Module):
    """Halves the map by a strided convolution and by a max pool, half of the channels each."""

    def __init__(self, variant: Variant, in_channels: int, channels: int) -> None:
        super().__init__()
        self.entry = unit(variant, in_channels, in_channels)
        self.strided = unit(variant, in_channels, channels // 2, 3, 2)
        self.pooled = unit(variant, in_channels, channels // 2)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.strided(self.entry(x)), self.pooled(F.max_pool2d(x, 2))], dim=1)


def down(variant: Variant, in_channels: int, channels: int) -> nn.Module:
    """The variant's way to halve a map."""
    if variant.pooled_down:
        return PooledDown(variant, in_channels, channels)
    return unit(variant, in_channels, channels, 3, 2)


class PyramidPool(nn.Module):
    """Concatenates a map and its 5, 9 and 13 wide max pools."""

    def __init__(self, rising: bool) -> None:
        super().__init__()
        self.rising = rising

    def forward(self, x: Tensor) -> Tensor:
        pools = [x]
        for _ in range(3):  # Pooling by 5 twice is pooling by 9, at a third of the cost.
            pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
        return torch.cat(pools if self.rising else pools[::-1], dim=1)


class CrossStage(nn.Module):
    """``fuse([main(entry(x)), bypass(x)])``, both paths ``hidden`` wide.

    With ``bypass_entry`` the bypass reads the entry's output in place of x.
    """

    def __init__(
        self,
        variant: Variant,
        in_channels: int,
        hidden: int,
        channels: int,
        main: list[nn.Module],
        bypass_entry: bool = False,
    ) -> None:
        super().__init__()
        self.bypass_entry = bypass_entry
        bypassed = hidden if bypass_entry else in_channels
        self.entry = unit(variant, in_channels, hidden)
        self.main = nn.Sequential(*main)
        self.bypass: nn.Module
        self.joint: nn.Module
        if variant.paper_branch:
            self.bypass = nn.Conv2d(bypassed, hidden, 1, bias=False)
            self.joint = nn.Sequential(_norm_and_activation(variant, 2 * hidden))
        else:
            self.bypass, self.joint = unit(variant, bypassed, hidden), nn.Identity()
        self.fuse = unit(variant, 2 * hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        entered = self.entry(x)
        paths = [self.main(entered), self.bypass(entered if self.bypass_entry else x)]
        return self.fuse(self.joint(concatenate(paths)))


def backbone_block(variant: Variant, channels: int, depth: int) -> CrossStage:
    """Residual bottlenecks on half of the channels."""
    half = channels // 2
    main: list[nn.Module] = [Bottleneck(variant, half, half, True) for _ in range(depth)]
    if variant.transition:
        main.append(unit(variant, half, half))
    return CrossStage(variant, channels, half, channels, main)


def neck_block(variant: Variant, width: int) -> CrossStage:
    """Merges two concatenated maps of ``width`` channels each."""
    main: list[nn.Module] = [
        Bottleneck(variant, width, width, False) for _ in range(variant.neck_depth)
    ]
    return CrossStage(variant, 2 * width, width, width, main, bypass_entry=True)


def spp_block(variant: Variant, in_channels: int, width: int) -> CrossStage:
    """Widens the coarsest level's receptive field."""
    main = [
        unit(variant, width, width, 3),
        unit(variant, width, width),
        PyramidPool(rising=variant.paper_branch),
    ]
    for repeat in range(variant.spp_repeats):
        main += [
            unit(variant, width if repeat else 4 * width, width),
            unit(variant, width, width, 3),
        ]
    return CrossStage(variant, in_channels, width, width, main)
