"""What the methods' rate schedules share. Each follows from the step, and has no state."""

import math

from mmengine.optim import OptimWrapper


def cosine(done: float) -> float:
    """Falls from 1 to 0 as ``done`` goes from 0 to 1."""
    return (1 + math.cos(math.pi * done)) / 2


def scale_rates(wrapper: OptimWrapper, factor: float) -> None:
    """Sets each group's rate to ``factor`` times the one that it began with."""
    for group in wrapper.optimizer.param_groups:
        group["lr"] = factor * group.setdefault("initial_lr", group["lr"])
