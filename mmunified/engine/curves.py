"""Loss and AP curves."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.engine.coco_metric import headline_name

History = dict[str, list[tuple[int, float]]]  # "train/NAME" or "val/NAME": (epoch, value)


def plot_curves(history: History, path: Path) -> None:
    """One panel per loss term, training beside validation, and one for the validation metrics."""
    losses = [key.removeprefix("train/") for key in history if key.startswith("train/loss_")]
    figure = Figure(figsize=(3.6 * (len(losses) + 1), 3.2), layout="constrained")
    *loss_axes, metric_axes = figure.subplots(1, len(losses) + 1, squeeze=False)[0]
    for axes, name in zip(loss_axes, losses, strict=True):
        for split, marker in (("train", ""), ("val", ".")):
            if points := history.get(f"{split}/{name}"):
                axes.plot(*zip(*points, strict=True), marker=marker, label=split)
        axes.set_title(name)
    for key, points in history.items():
        if label := headline_name(key.partition("/")[2]):
            metric_axes.plot(*zip(*points, strict=True), marker=".", label=label)
    metric_axes.set(title="validation", ylim=(0, 1.02))
    for axes in figure.axes:
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    figure.savefig(path, dpi=110)


@HOOKS.register_module()
class CurvesHook(Hook):
    """Records each epoch's losses and metrics, and draws ``curves.png`` when the run ends.

    The history is stored in checkpoints, so a resumed run's curves are whole.
    """

    def before_train_epoch(self, runner: Runner) -> None:
        self._losses: dict[str, list[float]] = defaultdict(list)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        for name, value in outputs.items():
            self._losses[name].append(float(value.detach()))

    def after_train_epoch(self, runner: Runner) -> None:
        means = {name: statistics.fmean(values) for name, values in self._losses.items()}
        self._record(runner, "train", runner.epoch + 1, means)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self._record(runner, "val", runner.epoch, metrics or {})

    @master_only
    def after_train(self, runner: Runner) -> None:
        plot_curves(runner.message_hub.get_info("history", {}), Path(runner.work_dir, "curves.png"))

    @staticmethod
    def _record(runner: Runner, split: str, epoch: int, values: dict) -> None:
        history = runner.message_hub.get_info("history", {})
        for name, value in values.items():
            history.setdefault(f"{split}/{name}", []).append((epoch, float(value)))
        runner.message_hub.update_info("history", history)
