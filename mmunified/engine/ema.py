"""An exponential moving average of the weights."""

import math
from typing import Any

import torch
from mmdet.registry import HOOKS, MODELS
from mmengine.hooks import EMAHook
from mmengine.model import BaseAveragedModel
from mmengine.runner import Runner
from torch import Tensor, nn


@MODELS.register_module()
class RampedEMA(BaseAveragedModel):
    """Averages all floating-point parameters and buffers, with a decay that grows with the run.

    Args:
        decay, ramp: After u updates the decay is ``decay·(1 − exp(−u / ramp))``.
        horizon: If set, the average instead spans this share of the updates so far, which suits a
            run of any length.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.9999,
        ramp: float = 2000,
        horizon: float | None = None,
    ) -> None:
        super().__init__(model, update_buffers=True)
        self.decay, self.ramp, self.horizon = decay, ramp, horizon
        self._pairs: tuple[list[Tensor], list[Tensor]] | None = None

    def avg_func(self, averaged: Any, source: Any, steps: int) -> None:
        """Updates a list of tensors at once."""
        if self.horizon is None:
            weight = 1 - self.decay * (1 - math.exp(-steps / self.ramp))
        else:
            weight = 1 / max(1.0, self.horizon * steps)
        torch._foreach_lerp_(averaged, source, weight)

    def update_parameters(self, model: nn.Module) -> None:
        if self._pairs is None:
            state = model.state_dict()
            names = [name for name, tensor in state.items() if tensor.is_floating_point()]
            self._pairs = [self.avg_parameters[n] for n in names], [state[n] for n in names]
        if self.steps == 0:  # The copy was made before the weights were initialised or loaded.
            super().update_parameters(model)
        else:
            self.steps += 1
            self.avg_func(*self._pairs, int(self.steps))


@HOOKS.register_module()
class RampedEMAHook(EMAHook):
    """Updates a ``RampedEMA`` after each optimiser step, not after each accumulated batch."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(ema_type="RampedEMA", **settings)

    def after_train_iter(self, runner: Runner, batch_idx: int, **batch: Any) -> None:
        if runner.optim_wrapper.should_update():
            super().after_train_iter(runner, batch_idx, **batch)
