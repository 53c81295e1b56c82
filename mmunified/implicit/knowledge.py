"""Implicit knowledge: a learned constant per channel, and the operator that applies it."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from mmunified.errors import UserError, check_choice
from mmunified.implicit.modelling import MODELLINGS, PRIOR_STD

OPERATORS = ("add", "multiply", "concatenate")
_RANGES: dict[str, tuple[Any, int, int]] = {
    "std": (int | float, 0, 10),
    "density": (int | float, 0, 1),
    "size": (int, 1, 100_000),
    "depth": (int, 1, 100),
    "per_anchor": (bool, 0, 1),
}


class ImplicitKnowledge(nn.Module):
    """Combines features x, (N, C, ...), with g, (C,): x + g, x ⊙ g or [g, x].

    Args:
        channels: C.
        operator: One of ``OPERATORS``.
        modelling: A key of ``MODELLINGS``.
        std: The spread of g's start about the operator's neutral value. 0 starts as the identity.
        options: The modelling's own settings: ``size``, ``depth`` or ``density``.
    """

    weight_decay = False  # Decay would pull a multiplicative g away from its neutral 1.

    def __init__(
        self,
        channels: int,
        operator: str = "add",
        modelling: str = "vector",
        std: float = PRIOR_STD,
        **options: Any,
    ) -> None:
        super().__init__()
        check_choice("operator", operator, OPERATORS)
        check_choice("modelling", modelling, MODELLINGS)
        own_settings = list(signature(MODELLINGS[modelling]).parameters)[3:]
        for name in options:
            check_choice("setting", name, ["operator", "modelling", "std", *own_settings])
        self.operator = operator
        self.neutral = 1.0 if operator == "multiply" else 0.0
        self.model = MODELLINGS[modelling](channels, self.neutral, std, **options)

    def value(self) -> Tensor:
        """g, (C,). Never in reduced precision: bf16 cannot tell 1.003 from 1."""
        with torch.autocast(next(self.parameters()).device.type, enabled=False):
            return self.model()

    def forward(self, features: Tensor) -> Tensor:
        g = self.value().view(1, -1, *[1] * (features.dim() - 2))
        if self.operator == "concatenate":
            return torch.cat([g.to(features.dtype).expand_as(features), features], dim=1)
        combined = features * g if self.operator == "multiply" else features + g
        return combined.to(features.dtype)

    def extra_repr(self) -> str:
        return f"operator={self.operator}"


def checked_settings(position: str, settings: object) -> dict | None:
    """A copy of a config's ``align`` or ``refine``, with its default operator. None means off."""
    if settings is None:
        return None
    if not isinstance(settings, Mapping):
        raise UserError(
            f"{position}={settings!r}: give None, or set {position}.operator and the like"
        )
    for name in _RANGES.keys() & settings.keys():
        kind, low, high = _RANGES[name]
        if not isinstance(settings[name], kind) or not low <= settings[name] <= high:
            wanted = "True or False" if kind is bool else f"a number from {low} to {high}"
            raise UserError(f"{position}.{name}={settings[name]!r}: give {wanted}")
    settings = {"operator": "multiply" if position == "refine" else "add", **settings}
    if position == "refine" and settings["operator"] == "concatenate":  # Its width is fixed.
        raise UserError("Refinement cannot concatenate: use operator='add' or 'multiply'")
    return settings
