"""Augmentation, drawn for each patch and applied to all patches of a batch at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mmunified.cpc import operations as ops
from mmunified.cpc.operations import uniform
from mmunified.errors import UserError, check_choice

# AutoAugment's operations, with the range of the strength. Sample pairing is left out: it would
# copy targets into the context.
AUTO_AUGMENT: dict[Callable[..., Tensor], tuple[float, float] | None] = {
    ops.shear_x: (-0.3, 0.3),
    ops.shear_y: (-0.3, 0.3),
    ops.translate_x: (-1 / 3, 1 / 3),
    ops.translate_y: (-1 / 3, 1 / 3),
    ops.rotate: (-30, 30),
    ops.cut_out: (0, 1 / 3),
    ops.solarise: (0, 1),
    ops.posterise: (4, 9),
    ops.contrast: (0.1, 1.9),
    ops.saturation: (0.1, 1.9),
    ops.brightness: (0.1, 1.9),
    ops.sharpness: (0.1, 1.9),
    ops.auto_contrast: None,
    ops.invert: None,
    ops.equalise: None,
}


def _auto_augment(x: Tensor) -> Tensor:
    """One operation for each patch."""
    choices = torch.randint(len(AUTO_AUGMENT), (len(x),))
    for number, (operation, limits) in enumerate(AUTO_AUGMENT.items()):
        if len(indices := _indices(choices == number, x)):
            chosen = x.index_select(0, indices)
            strength = [uniform(chosen, *limits)] if limits else []
            x.index_copy_(0, indices, operation(chosen, *strength))
    return x


def _elastic(x: Tensor) -> Tensor:
    return ops.deform(x, uniform(x, -0.08, 0.08, (2, 4, 4)), uniform(x, -0.2, 0.2, (2, 1, 1)))


def _histogram(x: Tensor) -> Tensor:
    return ops.remap(x, uniform(x, 0.25, 1, (3, 4)))


def _colour(x: Tensor) -> Tensor:
    limits = (-32 / 255, 32 / 255), (0.5, 1.5), (-0.2, 0.2), (0.5, 1.5)
    return ops.distort_colour(x, *(uniform(x, *pair) for pair in limits))


def _colour_drop(x: Tensor) -> Tensor:
    return x[torch.arange(len(x)), torch.randint(3, (len(x),))][:, None].expand_as(x)


def _indices(drawn: Tensor, x: Tensor) -> Tensor:
    """Choices are drawn on the CPU, so that a GPU is never waited for."""
    return drawn.nonzero()[:, 0].to(x.device, non_blocking=True)


# The steps that have a probability, in their order.
_STEPS: dict[str, Callable[[Tensor], Tensor]] = {
    "flip": lambda x: x.flip(-1),
    "elastic": _elastic,
    "histogram": _histogram,
    "colour": _colour,
    "colour_drop": _colour_drop,
    "grey": lambda x: ops.luma(x).expand_as(x),
}


@dataclass(frozen=True)
class PatchAugmentation:
    """The steps, in their order.

    Attributes:
        auto_augment: How many of AutoAugment's operations each patch gets.
        flip, elastic, histogram, colour, colour_drop, grey: The probability of each step. Colour
            dropping keeps one channel, and fills the other two with it.
        jitter: The share of a patch's side that is cropped off at random and padded back.
    """

    auto_augment: int = 0
    flip: float = 0.0
    elastic: float = 0.0
    histogram: float = 0.0
    colour: float = 0.0
    colour_drop: float = 0.0
    grey: float = 0.0
    jitter: float = 0.0

    def __post_init__(self) -> None:
        for name in (*_STEPS, "jitter"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"augment.{name}={getattr(self, name)} must be between 0 and 1")

    @torch.no_grad()
    def __call__(self, patches: Tensor) -> Tensor:
        """(N, 3, P, P) RGB in [0, 1]."""
        x = patches.clone()
        for _ in range(self.auto_augment):
            x = _auto_augment(x)
        for name, step in _STEPS.items():
            if len(indices := _indices(torch.rand(len(x)) < getattr(self, name), x)):
                x.index_copy_(0, indices, step(x.index_select(0, indices)))
        pixels = round(self.jitter * x.shape[-1])
        return ops.jitter(x, pixels) if pixels else x


RECIPES = {
    "none": PatchAugmentation(),
    "v1": PatchAugmentation(flip=0.5, grey=1.0, jitter=1 / 16),
    "v2": PatchAugmentation(auto_augment=2, elastic=0.2, histogram=0.2, colour=0.8, grey=0.25),
}


def build_augmentation(recipe: str = "v2", **changes: float) -> PatchAugmentation:
    check_choice("augment.recipe", recipe, RECIPES)
    for name in changes:
        check_choice("augment's key", name, vars(RECIPES[recipe]))
    return replace(RECIPES[recipe], **changes)  # type: ignore[arg-type]
