"""Training on one task in each step."""

from itertools import chain, repeat
from typing import Any

import torch
from mmdet.registry import LOOPS
from mmengine.dist import broadcast_object_list
from mmengine.runner import IterBasedTrainLoop

from mmunified.errors import check_choice
from mmunified.unit.data.samplers import seed_of


@LOOPS.register_module()
class MultiTaskTrainLoop(IterBasedTrainLoop):
    """Runs a ``TaskMixSampler``. Resuming loads no earlier batch, and repeats the run exactly.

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
        steps = range(self.iter, self.max_iters)
        seed = [self.runner.seed]
        broadcast_object_list(seed)  # With diff_rank_seed, the ranks would draw different tasks.
        self.dataloader.batch_sampler.plan(steps, seed[0], wrapper._accumulative_counts)
        # The parent discards a batch for each step that is done.
        self.dataloader_iterator = chain(repeat(None, self.iter), iter(self.dataloader))
        if self.idle == "step":
            wrapper.optimizer.register_step_pre_hook(_zero_idle_gradients)
        # Its warning about that would alarm someone who resumes a long run.
        self.runner.logger.addFilter(lambda record: "Advance dataloader" not in record.getMessage())
        return super().run()

    def run_iter(self, data_batch: Any) -> None:
        torch.manual_seed(seed_of(self.runner.seed, self.iter, self.runner.rank, 2))  # for dropout
        super().run_iter(data_batch)


def _zero_idle_gradients(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    """Only for parameters that have been used before, as in the PyTorch of the published runs."""
    for parameter, state in optimizer.state.items():
        if state and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
