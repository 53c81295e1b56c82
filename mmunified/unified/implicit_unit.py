"""UniT with implicit representations for each task."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.registry import MODELS
from torch import Tensor, nn

from mmunified.errors import UserError
from mmunified.implicit import ImplicitKnowledge
from mmunified.implicit.knowledge import checked_settings
from mmunified.implicit.wrapping import DEFAULTS
from mmunified.unit import UniT
from mmunified.unit.transformer import Memory, Queries


@MODELS.register_module()
class ImplicitUniT(UniT):
    """Each task aligns what the decoder reads, and refines what it gives the task's head.

    Args:
        align, refine: Settings of ``ImplicitKnowledge``. By default a vector is added to the
            encoders' tokens, and another multiplies the decoder's states. None is off.
        settings: Those of ``UniT``.
    """

    def __init__(
        self, align: Mapping | None = DEFAULTS, refine: Mapping | None = DEFAULTS, **settings: Any
    ) -> None:
        super().__init__(**settings)
        positions = {"align": checked_settings("align", align)}
        positions["refine"] = checked_settings("refine", refine)
        if align and align.get("operator") == "concatenate":
            raise UserError("The decoder's width is fixed: set align.operator to add or multiply")
        for task in self.tasks.values():
            width = (task.decoder or self.decoder).width
            task.implicit = nn.ModuleDict(
                {
                    position: ImplicitKnowledge(width, **chosen) if chosen else nn.Identity()
                    for position, chosen in positions.items()
                }
            )

    def decode(self, name: str, queries: Queries, memories: Sequence[Memory]) -> Tensor:
        align, refine = self.tasks[name].implicit.values()
        aligned = [one._replace(tokens=_on_last_axis(align, one.tokens)) for one in memories]
        return _on_last_axis(refine, super().decode(name, queries, aligned))


def _on_last_axis(knowledge: nn.Module, x: Tensor) -> Tensor:
    return knowledge(x.flatten(0, -2)).reshape_as(x)
