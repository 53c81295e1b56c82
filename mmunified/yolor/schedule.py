"""YOLOR's training schedule."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.engine.schedule import cosine
from mmunified.yolor.mosaic_dataset import MosaicDataset


def _between(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


@HOOKS.register_module()
class YOLORScheduleHook(Hook):
    """Sets the rate, momentum, gradient accumulation and mosaic phase of every step.

    All follow from the step number and the run's length. The hook has no state to lose on
    resuming, and another ``max_epochs`` or batch size needs no other change.

    Args:
        final_ratio: The cosine ends at this share of the optimiser's rate.
        by_epoch: The cosine is constant within an epoch.
        warmup_epochs, warmup_steps: Warm-up lasts the longer of the two, but at most a quarter of
            the run.
        warmup_bias_ratio: Biases start at this multiple of the rate; the rest start at 0.
        warmup_momentum: Where SGD's momentum starts.
        nominal_batch: Gradients are summed over about this many images, and weight decay is
            scaled to match. With ``--auto-scale-lr`` the rate is scaled in place of that. None
            takes one step per batch, on the mean loss.
    """

    priority = "HIGHEST"  # before the rate is logged

    def __init__(
        self,
        final_ratio: float = 0.2,
        by_epoch: bool = True,
        warmup_epochs: float = 3,
        warmup_steps: int = 1000,
        warmup_bias_ratio: float = 10.0,
        warmup_momentum: float = 0.8,
        nominal_batch: int | None = 64,
    ) -> None:
        self.final_ratio, self.by_epoch = final_ratio, by_epoch
        self.warmup_epochs, self.warmup_steps = warmup_epochs, warmup_steps
        self.warmup_bias_ratio, self.warmup_momentum = warmup_bias_ratio, warmup_momentum
        self.nominal_batch = nominal_batch

    def before_train(self, runner: Runner) -> None:
        for group in runner.optim_wrapper.optimizer.param_groups:
            for key in {"lr", "momentum", "weight_decay"} & group.keys():
                group.setdefault(f"initial_{key}", group[key])

    def before_train_epoch(self, runner: Runner) -> None:
        dataset = runner.train_dataloader.dataset
        if isinstance(dataset, MosaicDataset):
            dataset.set_epoch(runner.epoch, runner.max_epochs)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        warmup = max(self.warmup_epochs * len(runner.train_dataloader), self.warmup_steps)
        warmup = min(warmup, runner.max_iters / 4)
        warmth = min(1.0, runner.iter / warmup) if warmup else 1.0
        within = 0 if self.by_epoch else batch_idx / len(runner.train_dataloader)
        done = (runner.epoch + within) / runner.max_epochs
        ratio = _between(self.final_ratio, 1, cosine(done))
        decay_ratio = self._accumulate(runner, warmth)
        for group in runner.optim_wrapper.optimizer.param_groups:
            start = self.warmup_bias_ratio if group.get("role") == "biases" else 0
            group["lr"] = group["initial_lr"] * _between(start, ratio, warmth)
            group["weight_decay"] = group["initial_weight_decay"] * decay_ratio
            if "momentum" in group:
                group["momentum"] = _between(
                    self.warmup_momentum, group["initial_momentum"], warmth
                )

    def _accumulate(self, runner: Runner, warmth: float) -> float:
        """Sets how gradients are summed, and returns the matching factor for weight decay."""
        if self.nominal_batch is None:
            return 1.0
        if (runner.auto_scale_lr or {}).get("enable"):
            runner.optim_wrapper.sum_gradients(steps=1, gain=self.nominal_batch)
            return 1.0
        batch = runner.train_dataloader.batch_sampler.batch_size * runner.world_size
        steps = self.nominal_batch / batch
        runner.optim_wrapper.sum_gradients(max(round(_between(1, steps, warmth)), 1), gain=batch)
        return batch * max(round(steps), 1) / self.nominal_batch
