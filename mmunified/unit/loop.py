"""Training on one task in each step."""

from itertools import chain
from typing import Any

import torch
from mmdet.registry import LOOPS
from mmengine.runner import IterBasedTrainLoop

from mmunified.errors import check_choice


@LOOPS.register_module()
class MultiTaskTrainLoop(IterBasedTrainLoop):
    """Runs a ``TaskMixSampler``.

    Args:
        idle: What becomes of the parameters that a step's task does not use. "skip" leaves them.
            "step" gives them a zero gradient, so that momentum and weight decay go on moving them.
    """

    def __init__(self, idle: str = "skip", **settings: Any) -> None:
        check_choice("train_cfg.idle", idle, ("skip", "step"))
        super().__init__(**settings)
        self.idle = idle

    def run(self) -> Any:
        wrapper = self.runner.optim_wrapper
        self.dataloader.batch_sampler.plan(self.max_iters, wrapper._accumulative_counts)
        self.dataloader_iterator = chain(self.dataloader)  # The parent's is from before the plan.
        if self.idle == "step":
            wrapper.optimizer.register_step_pre_hook(_zero_idle_gradients)
        return super().run()


def _zero_idle_gradients(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    """Only for parameters that have been used before, as in the PyTorch of the published runs."""
    for parameter, state in optimizer.state.items():
        if state and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
