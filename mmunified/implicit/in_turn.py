"""One module per level, where a head has room for only one."""

from collections.abc import Iterable
from threading import get_ident
from typing import Any

from torch import Tensor, nn


class InTurn(nn.ModuleList):
    """Runs the next of its modules at each call, and starts over after the last.

    mmdet's heads call a shared layer once per level, finest first, and do not tell it the level.

    Args:
        modules: One for each call in a pass.
        caller: Each call of this module begins a pass, even if the last one was interrupted.
    """

    def __init__(self, modules: Iterable[nn.Module], caller: nn.Module) -> None:
        super().__init__(modules)
        self._next: dict[int, int] = {}  # by thread, since threads may share a model
        caller.register_forward_pre_hook(self._restart)

    def _restart(self, *_: Any) -> None:
        self._next.pop(get_ident(), None)

    def forward(self, features: Tensor) -> Tensor:
        turn = self._next.pop(get_ident(), 0)
        if turn + 1 < len(self):
            self._next[get_ident()] = turn + 1
        return self[turn](features)

    def follow(self, layer: nn.Module) -> None:
        """Passes each output of ``layer`` through this module."""
        layer.register_forward_hook(self._after)  # A bound method survives deepcopy; a closure not.

    def _after(self, layer: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
        return self(output)
