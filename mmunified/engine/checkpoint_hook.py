"""A run's two checkpoints."""

import math
import os
import time
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner

from mmunified.errors import UserError, check_choice
from mmunified.host.runner import is_resuming, is_training, stop_formatting

FORMAT_KEY = "mmunified_format"
FORMAT_VERSION = 1
TRAINED_ON_KEY = "mmunified_images"
RUN_FILES = ("best.pth", "last.pth", "last_checkpoint", "curves.png", "report.html")


def trained_on(checkpoint: dict) -> set[int]:
    """The fingerprints of a checkpoint's training images, if it has them."""
    return set(checkpoint.get("meta", {}).get(TRAINED_ON_KEY, torch.zeros(0)).tolist())


def _fingerprints(runner: Runner) -> list[int]:
    dataset = runner.train_dataloader.dataset
    while hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return getattr(dataset, "fingerprints", [])


@HOOKS.register_module()
class BestAndLastCheckpointHook(Hook):
    """Keeps ``best.pth``, to use, and ``last.pth``, to resume from, in the work folder.

    A file is replaced only by a complete one, and a new run moves an earlier one's files aside.

    Args:
        metric: The validation result that ``best.pth`` maximises.
        seconds: ``last.pth`` is written this often, at the next epoch (or step, in a loop
            that counts steps), and also with ``best.pth`` and at the end.
    """

    priority = "VERY_LOW"  # after the EMA hook has put the weights in place

    def __init__(self, metric: str = "coco/bbox_mAP", seconds: float = 20) -> None:
        self.metric, self.seconds = metric, seconds
        self._saved_at = time.monotonic()

    def before_run(self, runner: Runner) -> None:
        stop_formatting(runner.cfg)

    @master_only
    def before_train(self, runner: Runner) -> None:
        self._saved_at = time.monotonic()
        work_dir = Path(runner.work_dir)
        earlier = [work_dir / name for name in RUN_FILES if (work_dir / name).exists()]
        if runner.iter > 0 and not (work_dir / "best.pth").exists():  # resumed from elsewhere
            runner.message_hub.pop_info("best_score")
        if runner.iter == 0 and earlier:
            folder = work_dir / f"before_{runner.timestamp}"
            folder.mkdir(exist_ok=True)
            for path in earlier:
                path.rename(folder / path.name)
            runner.logger.warning(f"Moved an earlier run's results to {folder}")

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        resumable = batch_idx == 0 or not isinstance(runner.train_loop, EpochBasedTrainLoop)
        if resumable and time.monotonic() - self._saved_at > self.seconds:
            self._save_last(runner)

    def after_train(self, runner: Runner) -> None:
        self._save_last(runner)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        metrics = metrics or {}
        check_choice("default_hooks.checkpoint.metric", self.metric, metrics)
        score = metrics[self.metric]
        if score >= runner.message_hub.get_info("best_score", -math.inf):
            runner.message_hub.update_info_dict({"best_score": score, "best_epoch": runner.epoch})
            self._save(runner, "best.pth", resumable=False)
            self._save_last(runner)  # It holds the score to beat.

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint["meta"][FORMAT_KEY] = FORMAT_VERSION
        checkpoint["meta"][TRAINED_ON_KEY] = torch.tensor(_fingerprints(runner), dtype=torch.long)
        if "optimizer" not in checkpoint:
            checkpoint.pop("ema_state_dict", None)
            checkpoint.pop("message_hub")

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if is_training(runner) and is_resuming(runner):
            before, now = trained_on(checkpoint), set(_fingerprints(runner))
            # A few images may have been mended or removed.
            if before and now and len(before & now) < 0.9 * len(before | now):
                raise UserError(
                    f"Only {len(before & now)} of the {len(now)} training images are among this "
                    f"run's {len(before)}: give its own data, or start a new run from its weights"
                )

    @master_only
    def _save_last(self, runner: Runner) -> None:
        path = self._save(runner, "last.pth", resumable=True)
        pointer = path.with_name("last_checkpoint")  # where --resume looks
        pointer.with_suffix(".partial").write_text(str(path))
        os.replace(pointer.with_suffix(".partial"), pointer)
        self._saved_at = time.monotonic()

    @master_only
    def _save(self, runner: Runner, name: str, resumable: bool) -> Path:
        path = Path(runner.work_dir, name)
        partial = path.with_suffix(".partial")
        runner.save_checkpoint(
            runner.work_dir,
            partial.name,
            save_optimizer=resumable,
            save_param_scheduler=resumable and runner.param_schedulers is not None,
            meta={"epoch": runner.epoch, "iter": runner.iter},
        )
        os.replace(partial, path)
        return path
