"""A test's or a validation's results, as `test` and `train` return and report them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.engine.checkpoint_hook import trained_on
from mmunified.engine.curves import Curves
from mmunified.workflows.report.analysis import Analysis
from mmunified.workflows.report.matching import MatchedImage, MatchRecorder
from mmunified.workflows.report.page import write_report


@dataclass(frozen=True)
class Scores:
    split: str
    images: int
    fingerprints: list[int]  # of the whole split
    classes: tuple[str, ...]
    metrics: dict[str, float]
    per_class: dict[str, dict]
    matches: list[MatchedImage]

    @classmethod
    def of(cls, loop: Any, split: str, metrics: dict) -> "Scores":
        """After a loop whose evaluator was given to ``record_matches``."""
        dataset, (*own, recorder) = loop.dataloader.dataset, loop.evaluator.metrics
        return cls(
            split,
            len(dataset),
            dataset.fingerprints,
            tuple(dataset.metainfo["classes"]),
            {k: float(v) for k, v in metrics.items() if "/" in k or "loss" not in k},
            next((one.per_class for one in own if hasattr(one, "per_class")), {}),
            recorder.images,
        )

    def report(
        self, path: Path, checkpoint: Path, data: Path, curves: Curves, seen: set[int]
    ) -> dict:
        """Writes the page, and returns the result. ``seen`` are the training images' keys."""
        analysis = Analysis(self.matches, self.classes) if self.matches else None
        known = sum(key in seen for key in self.fingerprints)
        left_out = known if self.images + known == len(self.fingerprints) else 0
        result = {
            "split": self.split,
            "images": self.images,
            "trained_on": {"left_out": left_out, "scored": known - left_out},
            "metrics": self.metrics,
            "per_class": self.per_class,
            "best_threshold": analysis.summary() if analysis else None,
            "report": str(path),
        }
        if is_main_process():
            facts = {"Checkpoint": checkpoint.absolute(), "Data": data}
            write_report(path, facts, result, analysis, curves)
        return result


def record_matches(loop: Any) -> None:
    if not isinstance(loop.evaluator.metrics[-1], MatchRecorder):
        loop.evaluator.metrics.append(MatchRecorder())


class BestValidation(Hook):
    """Keeps the scores that chose best.pth, so that it need not be read and tested again."""

    priority = "LOWEST"  # after the checkpoint hook has chosen

    def __init__(self) -> None:
        self._scores: Scores | None = None
        self._meta: dict = {}  # of the last checkpoint, whose curves go furthest

    def before_val_epoch(self, runner: Runner) -> None:
        record_matches(runner.val_loop)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        if metrics and runner.message_hub.get_info("is_best"):
            self._scores = Scores.of(
                runner.val_loop, runner.cfg.val_dataloader.dataset.split, metrics
            )

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._meta = checkpoint["meta"]

    def report(self, path: Path, checkpoint: Path, data: Path) -> dict | None:
        """As ``Scores.report``. None if a resumed run did not beat its earlier best."""
        curves, seen = Curves.stored_in(self._meta), trained_on({"meta": self._meta})
        return self._scores.report(path, checkpoint, data, curves, seen) if self._scores else None
