"""Feature alignment on the outputs of any neck."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmunified.errors import UserError
from mmunified.implicit.knowledge import ImplicitKnowledge, checked_settings
from mmunified.implicit.wrapping import DEFAULTS, wrapped_settings


class ProjectedConcatenation(nn.Module):
    """P [g, x], where the learned P, (C, 2C), restores the width that the head expects.

    P starts as [I, I]: the identity when g = 0, with a gradient for g.
    """

    weight_decay = False

    def __init__(self, channels: int, **settings: Any) -> None:
        super().__init__()
        self.knowledge = ImplicitKnowledge(channels, **settings)
        self.projection = nn.Parameter(torch.eye(channels).repeat(1, 2))

    def effective_parameters(self) -> tuple[Tensor, Tensor]:
        """The matrix, (C, C), and the shift, (C,), that x undergoes."""
        of_knowledge, of_features = self.projection.chunk(2, dim=1)
        return of_features, (of_knowledge * self.knowledge.value()).sum(1)

    def forward(self, features: Tensor) -> Tensor:
        matrix, shift = self.effective_parameters()
        return F.conv2d(features, matrix[..., None, None], shift)


@MODELS.register_module("ImplicitNeck")
def with_alignment(
    wraps: dict,
    align: Mapping | None = DEFAULTS,
    level_channels: Sequence[int] | None = None,
    **settings: Any,
) -> nn.Module:
    """The neck ``wraps``, with one g for each map that it returns.

    The result is the stock neck with one more child, ``implicit``, so its class, initialisation
    and state-dict keys are unchanged.

    Args:
        wraps: A neck's config, of which the type is enough.
        align: Settings of ``ImplicitKnowledge``; by default, an added vector. None is off.
        level_channels: The width of each map; by default read from the neck's settings.
        settings: The neck's own, which a config usually inherits.
    """
    settings, align = wrapped_settings(wraps, settings), checked_settings("align", align)
    neck = MODELS.build(settings)
    if align is None:
        return neck
    widths = list(level_channels or _level_channels({**settings, **vars(neck)}))
    kind = ProjectedConcatenation if align["operator"] == "concatenate" else ImplicitKnowledge
    neck.implicit = nn.ModuleList(kind(width, **align) for width in widths)
    neck.level_channels = widths
    neck.register_forward_hook(_align)
    return neck


def _level_channels(settings: dict) -> Sequence[int]:
    widths, inputs = settings.get("out_channels"), settings.get("in_channels")
    if widths is None:
        raise UserError(
            f"{settings['type']} has no out_channels: set the neck's level_channels to the width "
            "of each map that it returns"
        )
    if isinstance(widths, Sequence):
        return widths
    num_inputs = len(inputs) if isinstance(inputs, Sequence) else 1
    return [widths] * (settings.get("num_outs") or num_inputs)


def _align(neck: Any, inputs: tuple, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
    widths = [x.shape[1] for x in maps]
    if widths != neck.level_channels:
        raise UserError(
            f"{type(neck).__name__} returns maps of widths {widths}, not {neck.level_channels}: "
            f"set the neck's level_channels={widths}"
        )
    return tuple(align(x) for align, x in zip(neck.implicit, maps, strict=True))
