"""UniT's learning rate."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.engine.schedule import cosine, scale_rates


@HOOKS.register_module()
class UniTScheduleHook(Hook):
    """A linear warm-up, of at most a quarter of the run, and then a cosine to zero.

    The rate follows from the step and the run's length, so it has no state to resume.
    """

    priority = "HIGHEST"  # before the rate is logged

    def __init__(self, warmup_steps: int = 2000) -> None:
        self.warmup_steps = warmup_steps

    def factor(self, step: int, steps: int) -> float:
        warmup = min(self.warmup_steps, steps // 4)
        if step < warmup:
            return step / warmup
        return cosine((step - warmup) / (steps - warmup))

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        scale_rates(runner.optim_wrapper, self.factor(runner.iter, runner.max_iters))
