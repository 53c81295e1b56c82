"""A run's two checkpoints."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.config import Config
from mmengine.dist import broadcast, broadcast_object_list, is_main_process, master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.engine.run_folder import BEST, LAST, RUN_FILES, claim, set_aside
from mmunified.engine.saving import replacing
from mmunified.engine.steps import DONE_IN_EPOCH_KEY
from mmunified.errors import UserError, check_choice
from mmunified.host import runner as host
from mmunified.host.checkpoints import read_checkpoint

FORMAT_KEY = "mmunified_format"
FORMAT_VERSION = 1
TRAINED_ON_KEY = "mmunified_images"
_BEST_KEY = "mmunified_best"


def trained_on(checkpoint: dict) -> set[int]:
    """The fingerprints of a checkpoint's training images, if it has them."""
    return set(checkpoint.get("meta", {}).get(TRAINED_ON_KEY, torch.zeros(0)).tolist())


def _fingerprints(runner: Runner) -> list[int]:
    dataset = runner.train_dataloader.dataset
    while hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return getattr(dataset, "fingerprints", [])


@master_only
def _take_over_folder(runner: Runner) -> dict:
    """Spares an earlier run's files, and stores the config. Returns the best result to beat."""
    folder, source = Path(runner.work_dir), Path(runner.cfg.filename or "")
    copy = folder / source.name
    copies = [source.name] if source.name and copy.resolve() != source.resolve() else []
    origin = Path(host.checkpoint_to_load(runner) or folder / LAST).resolve().parent
    goes_on = runner.iter > 0 and origin == folder.resolve()
    if not goes_on and (aside := set_aside(folder, [*RUN_FILES, *copies], runner.timestamp)):
        runner.logger.warning(f"Moved an earlier run's results to {aside}")
    if copies and not copy.exists():
        with replacing(copy) as partial:
            partial.write_text(runner.cfg.pretty_text, "utf-8")
    if not (folder / BEST).exists():
        return {"best_score": -math.inf}
    return read_checkpoint(folder / BEST)["meta"].get(_BEST_KEY, {})  # It may be newer than last.


@HOOKS.register_module()
class BestAndLastCheckpointHook(Hook):
    """Keeps ``best.pth``, to use, and ``last.pth``, to resume from, in the work folder.

    A file is replaced only by a complete one. A new run moves an earlier one's files aside, and is
    refused while another is using the folder.

    Args:
        metric: The validation result that ``best.pth`` maximises.
        seconds: ``last.pth`` is written this often, and also with ``best.pth`` and at the end. It
            waits for the optimiser's next step, so that no rank holds half-summed gradients.
    """

    priority = "VERY_LOW"  # after the EMA hook has put the weights in place
    writes_config = True  # in place of the runner, which would overwrite an earlier run's

    def __init__(self, metric: str = "coco/bbox_mAP", seconds: float = 20) -> None:
        self.metric, self.seconds = metric, seconds
        self._due_at, self._has_stepped = math.inf, False

    def before_run(self, runner: Runner) -> None:
        host.stop_formatting(runner.cfg)
        if not host.is_training(runner):
            return
        folder = Path(runner.work_dir)
        if is_main_process():
            self._lock = claim(folder)
        if host.is_resuming(runner) and not host.checkpoint_to_load(runner):
            if (folder / LAST).exists():
                host.set_checkpoint_to_load(runner, str(folder / LAST), resume=True)
            elif not (folder / "last_checkpoint").exists():
                runner.logger.warning(f"{folder} has no {LAST} to resume: starting anew")
                source = runner.cfg.filename  # mmdet's --resume has erased its load_from.
                weights = Config.fromfile(source).get("load_from") if source else None
                host.set_checkpoint_to_load(runner, weights, resume=False)

    def before_train(self, runner: Runner) -> None:
        self._due_at = time.monotonic() + self.seconds
        best = [_take_over_folder(runner)]
        broadcast_object_list(best)
        runner.message_hub.update_info_dict(best[0])

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        counts_steps = host.counted_unit(runner) == "step"
        within_epochs = runner.message_hub.get_info(DONE_IN_EPOCH_KEY) is not None
        if counts_steps or within_epochs or batch_idx == 0:
            self._save_last_if_due(runner)

    def after_train_iter(self, runner: Runner, batch_idx: int, **batch: Any) -> None:
        self._has_stepped = runner.optim_wrapper.should_update()

    @master_only
    def after_train(self, runner: Runner) -> None:
        self._save(runner, LAST)
        self._lock.release()

    def before_val_epoch(self, runner: Runner) -> None:
        """Each rank has its own BatchNorm statistics, and the score must be of those saved."""
        for buffer in host.bare_model(runner).buffers() if runner.distributed else ():
            if buffer.is_floating_point():
                broadcast(buffer)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        metrics = metrics or {}
        # mmdet's CocoMetric gives no result until the model detects something.
        if any("loss" not in name for name in metrics):
            check_choice("default_hooks.checkpoint.metric", self.metric, metrics)
        score, hub = metrics.get(self.metric, math.nan), runner.message_hub
        is_best = host.is_training(runner) and score >= hub.get_info("best_score", -math.inf)
        hub.update_info("is_best", bool(is_best))
        if is_best:
            best = {
                "best_score": score,
                f"best_{host.counted_unit(runner)}": host.units_done(runner),
            }
            hub.update_info_dict(best)
            self._save(runner, BEST, {_BEST_KEY: best})
            self._due_at = -math.inf
        self._save_last_if_due(runner)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint["meta"][FORMAT_KEY] = FORMAT_VERSION
        checkpoint["meta"][TRAINED_ON_KEY] = torch.tensor(_fingerprints(runner), dtype=torch.long)
        if "optimizer" not in checkpoint:
            checkpoint.pop("ema_state_dict", None)
            checkpoint.pop("message_hub")

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if host.is_training(runner) and host.is_resuming(runner):
            if "message_hub" not in checkpoint:
                raise UserError(f"This checkpoint has only weights: resume from the run's {LAST}")
            before, now = trained_on(checkpoint), set(_fingerprints(runner))
            # A few images may have been mended or removed.
            if before and now and len(before & now) < 0.9 * len(before | now):
                raise UserError(
                    f"Only {len(before & now)} of the {len(now)} training images are among this "
                    f"run's {len(before)}: give its own data, or start a new run from its weights"
                )

    def _save_last_if_due(self, runner: Runner) -> None:
        if self._has_stepped and time.monotonic() >= self._due_at:
            self._save(runner, LAST)
            self._due_at, self._has_stepped = time.monotonic() + self.seconds, False

    @master_only
    def _save(self, runner: Runner, name: str, meta: dict | None = None) -> None:
        with replacing(Path(runner.work_dir, name)) as partial:
            runner.save_checkpoint(
                runner.work_dir,
                partial.name,
                save_optimizer=name == LAST,
                save_param_scheduler=name == LAST and runner.param_schedulers is not None,
                meta={"epoch": runner.epoch, "iter": runner.iter, **(meta or {})},
            )
