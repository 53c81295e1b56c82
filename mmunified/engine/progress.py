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
        plan = f"Training for {runner.max_epochs} epochs of {len(runner.train_dataloader)} steps"
        say(plan)
        self._open("train", runner.max_iters, runner.iter)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._bar.set_description(f"epoch {runner.epoch + 1}/{runner.max_epochs}", refresh=False)
        self._bar.set_postfix_str(f"loss {outputs['loss'].item():.3f}", refresh=False)
        self._bar.update()

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        shown = headline(metrics or {})
        say(f"epoch {runner.epoch}/{runner.max_epochs}  validation {shown}")

    def after_train(self, runner: Runner) -> None:
        self._bar.close()

    def before_test(self, runner: Runner) -> None:
        self._open("test", len(runner.test_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, **batch: Any) -> None:
        self._bar.update()

    def after_test(self, runner: Runner) -> None:
        self._bar.close()
