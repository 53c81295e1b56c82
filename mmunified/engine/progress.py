"""Progress bars."""

import sys
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dist import is_main_process, master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from tqdm import tqdm

from mmunified.engine.coco_metric import headline
from mmunified.errors import printable
from mmunified.host.runner import counted_unit, units_done, units_planned


@master_only
def say(message: str) -> None:
    """A line on standard error, above any bar."""
    tqdm.write(printable(message), sys.stderr)


@HOOKS.register_module()
class ProgressBarHook(Hook):
    """One bar on standard error for a training run or a test, and a line per validation."""

    def _open(self, name: str, total: int, done: int = 0) -> None:
        hidden = None if is_main_process() else True  # None: unless there is a terminal
        self._bar = tqdm(desc=name, total=total, initial=done, unit="step", disable=hidden)

    def before_train(self, runner: Runner) -> None:
        if counted_unit(runner) == "epoch":
            say(f"Training for {runner.max_epochs} epochs of {len(runner.train_dataloader)} steps")
        else:
            say(f"Training for {runner.max_iters} steps")
        self._open("train", runner.max_iters, runner.iter)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if counted_unit(runner) == "epoch":
            epoch = f"epoch {runner.epoch + 1}/{runner.max_epochs}"
            self._bar.set_description(epoch, refresh=False)
        self._bar.set_postfix_str(f"loss {outputs['loss'].item():.3f}", refresh=False)
        self._bar.update()

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        now = f"{counted_unit(runner)} {units_done(runner)}/{units_planned(runner)}"
        say(f"{now}  validation {headline(metrics or {})}")

    def after_train(self, runner: Runner) -> None:
        self._bar.close()

    def before_test(self, runner: Runner) -> None:
        self._open("test", len(runner.test_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, **batch: Any) -> None:
        self._bar.update()

    def after_test(self, runner: Runner) -> None:
        self._bar.close()
