"""The encoders: pre-activation ResNets with layer norm."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mmdet.registry import MODELS
from mmdet.utils import OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmunified.errors import check_choice

NORMS: dict[str, Callable[[int], nn.Module]] = {
    "layer": lambda width: nn.GroupNorm(1, width),  # over a whole patch, and so at any size
    "batch": nn.BatchNorm2d,
    "none": lambda width: nn.Identity(),
}


class Stage(NamedTuple):
    blocks: int
    bottleneck: int | None  # None: a block is one 3×3 convolution
    width: int
    stride: int


class Variant(NamedTuple):
    stem_width: int
    stem_kernel: int
    stem_pool: bool
    stages: tuple[Stage, ...]


_FIRST_STAGES = Stage(3, 64, 256, 1), Stage(4, 128, 512, 2)
VARIANTS = {
    "resnet101": Variant(64, 7, True, (*_FIRST_STAGES, Stage(23, 256, 1024, 2))),
    "resnet161": Variant(64, 7, True, (*_FIRST_STAGES, Stage(46, 512, 4096, 2))),
    "lite": Variant(64, 5, False, (Stage(2, None, 128, 2), Stage(1, None, 256, 2))),
}


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer


def activation(norm: str, width: int) -> nn.Sequential:
    return nn.Sequential(NORMS[norm](width), nn.ReLU(inplace=norm != "none"))


class Bottleneck(nn.Module):
    """It starts as its shortcut, so that a deep stack trains without normalisation too."""

    def __init__(self, inputs: int, inner: int, outputs: int, stride: int, norm: str) -> None:
        super().__init__()
        self.activation = activation(norm, inputs)
        last = _convolution(inner, outputs, 1)
        nn.init.zeros_(last.weight)
        self.branch = nn.Sequential(
            _convolution(inputs, inner, 1),
            activation(norm, inner),
            _convolution(inner, inner, 3, stride),
            activation(norm, inner),
            last,
        )
        same = inputs == outputs and stride == 1
        self.shortcut = None if same else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        active = self.activation(x)
        return self.branch(active) + (x if self.shortcut is None else self.shortcut(active))


class PlainBlock(nn.Module):
    """One 3×3 convolution, which is residual where it keeps the shape."""

    def __init__(self, inputs: int, outputs: int, stride: int, norm: str) -> None:
        super().__init__()
        self.activation = activation(norm, inputs)
        self.convolution = _convolution(inputs, outputs, 3, stride)
        self.residual = inputs == outputs and stride == 1

    def forward(self, x: Tensor) -> Tensor:
        y = self.convolution(self.activation(x))
        return x + y if self.residual else y


def build_stage(inputs: int, stage: Stage, norm: str) -> nn.Sequential:
    shapes = [(inputs, stage.stride)] + [(stage.width, 1)] * (stage.blocks - 1)
    return nn.Sequential(
        *(
            Bottleneck(width, stage.bottleneck, stage.width, stride, norm)
            if stage.bottleneck
            else PlainBlock(width, stage.width, stride, norm)
            for width, stride in shapes[: stage.blocks]
        )
    )


@MODELS.register_module()
class CPCResNet(BaseModule):
    """Maps RGB patches or whole images in [0, 1] to the feature maps of ``out_indices``.

    Args:
        variant: "resnet161" (CPC v2), "resnet101" (CPC v1), both of stride 16, or "lite".
        norm: "layer", "batch" or "none".
        out_indices: Which stages to return. The last one ends with normalisation and a ReLU.
    """

    def __init__(
        self,
        variant: str = "resnet161",
        norm: str = "layer",
        out_indices: Sequence[int] = (-1,),
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(init_cfg)
        check_choice("backbone.variant", variant, VARIANTS)
        check_choice("backbone.norm", norm, NORMS)
        row = VARIANTS[variant]
        widths = [row.stem_width, *(stage.width for stage in row.stages)]
        self.out_indices = out_indices
        self.out_channels = tuple(widths[1:][index] for index in out_indices)
        self.stem = nn.Sequential(_convolution(3, row.stem_width, row.stem_kernel, 2))
        if row.stem_pool:
            self.stem.append(nn.MaxPool2d(3, 2, 1))
        self.stages = nn.ModuleList(
            build_stage(width, stage, norm)
            for width, stage in zip(widths, row.stages, strict=False)
        )
        self.activation = activation(norm, widths[-1])

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        x = self.stem(4 * images - 2)
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        maps[-1] = self.activation(x)
        return tuple(maps[index] for index in self.out_indices)
