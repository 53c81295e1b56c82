"""Loss and metric curves."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.engine.coco_metric import headline_name
from mmunified.engine.saving import replacing
from mmunified.host.runner import counted_unit, limit_history, units_done

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CURVES_KEY = "mmunified_curves"
_SUMS_KEY = "sums_since_last_point"
_VALIDATION = "validation"
_POINTS = 100  # of a loop that counts steps
_COLUMNS = 4
_WIDE_RANGE = 20


@dataclass(frozen=True)
class Curves:
    """``history`` maps "train/NAME" and "val/NAME" to pairs of a time in ``unit`` and a value."""

    history: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    unit: str = "epoch"

    @classmethod
    def stored_in(cls, meta: dict) -> "Curves":
        """A checkpoint's, up to when it was saved."""
        return cls(**meta.get(CURVES_KEY, {}))

    def panels(self) -> list[str]:
        """Each loss term, or else their sum, and then the validation metrics."""
        names = [key.removeprefix("train/") for key in self.history if key.startswith("train/")]
        # A dot marks a copy of a term for an inner layer, as in DETR's d0.loss_cls.
        terms = [name for name in names if "loss" in name and name != "loss" and "." not in name]
        return (terms or ["loss"] * bool(names)) + [_VALIDATION] * bool(self._lines(_VALIDATION))

    def draw(self, panel: str, axes: "Axes") -> None:
        for label, points in self._lines(panel).items():
            marker = "." if label != "train" or len(points) == 1 else ""
            axes.plot(*zip(*points, strict=True), marker=marker, label=label)
        axes.set(title=panel, xlabel=self.unit)
        if panel == _VALIDATION:
            axes.set_ylim(0, max(1.02, axes.get_ylim()[1]))
        elif axes.dataLim.y1 > _WIDE_RANGE * axes.dataLim.y0 > 0:  # A spike would flatten the rest.
            axes.set_yscale("log")
        axes.locator_params("x", integer=True, nbins=6)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()

    def save(self, path: Path) -> None:
        """All panels in one picture."""
        from matplotlib.figure import Figure

        panels = self.panels() or [_VALIDATION]
        rows, columns = -(-len(panels) // _COLUMNS), min(len(panels), _COLUMNS)
        figure = Figure(figsize=(3.6 * columns, 3.2 * rows), layout="constrained")
        for number, panel in enumerate(panels, 1):
            self.draw(panel, figure.add_subplot(rows, columns, number))
        with replacing(path) as partial:
            figure.savefig(partial, format="png", dpi=110)

    def _lines(self, panel: str) -> dict[str, list[tuple[int, float]]]:
        lines = {}
        for key, points in self.history.items():
            split, _, name = key.partition("/")
            if name == panel:
                lines[split] = points
            elif panel == _VALIDATION and split == "val" and (label := headline_name(name)):
                lines[label] = points
        return lines


@HOOKS.register_module()
class CurvesHook(Hook):
    """Records losses and metrics, and draws ``curves.png`` when the run ends.

    The history is stored in checkpoints, so a resumed run's curves are whole.
    """

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        sums = runner.message_hub.get_info(_SUMS_KEY, {})
        for name, value in outputs.items():  # Tensors, so that a GPU is not waited for.
            total, steps = sums.get(name, (0, 0))
            sums[name] = total + value.detach().float(), steps + 1
        runner.message_hub.update_info(_SUMS_KEY, sums)
        is_point = (runner.iter + 1) % -(-runner.max_iters // _POINTS) == 0
        if is_point and counted_unit(runner) == "step":
            self._record_means(runner, runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        self._record_means(runner, units_done(runner) + (counted_unit(runner) == "epoch"))

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        _record(runner, "val", units_done(runner), metrics or {})

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint["meta"][CURVES_KEY] = asdict(_curves(runner))

    @master_only
    def after_train(self, runner: Runner) -> None:
        _curves(runner).save(Path(runner.work_dir, "curves.png"))

    def _record_means(self, runner: Runner, now: int) -> None:
        sums = runner.message_hub.get_info(_SUMS_KEY, {})
        _record(runner, "train", now, {name: total / n for name, (total, n) in sums.items()})
        sums.clear()
        limit_history(runner)


def _curves(runner: Runner) -> Curves:
    return Curves(runner.message_hub.get_info("history", {}), counted_unit(runner))


def _record(runner: Runner, split: str, now: int, values: dict) -> None:
    history = _curves(runner).history
    for name, value in values.items():
        history.setdefault(f"{split}/{name}", []).append((now, float(value)))
    runner.message_hub.update_info("history", history)
