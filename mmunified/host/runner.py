"""What we need of MMEngine's runner, and it has no public way to ask for."""

import io
import logging
import re
import sys
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from inspect import signature
from typing import Any
from unittest.mock import patch

from mmengine.config import Config
from mmengine.dist import is_distributed, is_main_process
from mmengine.model import is_model_wrapper
from mmengine.runner import CheckpointLoader, EpochBasedTrainLoop, Runner

from mmunified.errors import UserError, naming_failed_download
from mmunified.host.checkpoints import read_checkpoint


def bare_model(runner: Runner) -> Any:
    """The model without its distributed wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def as_list(settings: Any) -> list:
    """MMEngine takes one component or a list of them."""
    return list(settings) if isinstance(settings, list | tuple) else [settings] if settings else []


def checkpoint_to_load(runner: Runner) -> str | None:
    return runner._load_from


def set_checkpoint_to_load(runner: Runner, path: str | None, resume: bool) -> None:
    runner._load_from, runner._resume = path, resume


def is_resuming(runner: Runner) -> bool:
    """Whether the checkpoint being loaded continues a run, and is not only its starting weights."""
    return runner._resume


def stop_formatting(cfg: Config) -> None:
    """MMEngine runs yapf, for seconds, over a config that it logs or puts in a checkpoint."""
    object.__setattr__(cfg, "_format_python_code", False)


def has_loaded_weights(runner: Runner) -> bool:
    return runner._has_loaded


def is_training(runner: Runner) -> bool:
    """Whether the runner was asked to train. Asking for ``train_loop`` would build one."""
    return not isinstance(runner._train_loop, dict | None)


def counted_unit(runner: Runner) -> str:
    """What the run's length is set in: "epoch" or "step"."""
    by_epoch = not is_training(runner) or isinstance(runner.train_loop, EpochBasedTrainLoop)
    return "epoch" if by_epoch else "step"


def units_done(runner: Runner) -> int:
    return runner.epoch if counted_unit(runner) == "epoch" else runner.iter


def units_planned(runner: Runner) -> int:
    return runner.max_epochs if counted_unit(runner) == "epoch" else runner.max_iters


def limit_history(runner: Runner) -> None:
    """The log keeps each step's values, and copies all of them at each step and checkpoint."""
    if not runner.log_processor.custom_cfg:  # which may ask for the mean of a whole run
        for history in runner.message_hub.log_scalars.values():
            history.max_length = max(1000, runner.log_processor.window_size)


_stock_dump_config = Runner.dump_config


def _dump_config(runner: Runner) -> None:
    """The runner would write over an earlier run's config, or the user's own, before any hook."""
    if not any(getattr(hook, "writes_config", False) for hook in runner.hooks):
        _stock_dump_config(runner)


Runner.dump_config = _dump_config

# Top-level settings that MMEngine's runner reads, whether or not a config has them.
_RUNNER_KEYS = {
    *signature(Runner).parameters,
    *("compile", "sync_bn", "find_unused_parameters", "model_wrapper_cfg"),
    *("activation_checkpointing", "efficient_conv_bn_eval"),
}


_NUMBERS_OR_WORDS = ("queries", "loss_scale", "window_size", "padding")


def _takes_only_numbers(settings: Any, key: str) -> bool:
    for part in key.split("."):
        if isinstance(settings, list | tuple):
            settings = {str(index): item for index, item in enumerate(settings)}
        settings = settings.get(part) if isinstance(settings, Config | dict) else None
    return isinstance(settings, int | float) and not key.endswith(_NUMBERS_OR_WORDS)


def merge_overrides(cfg: Config, options: dict | None) -> None:
    """MMEngine takes any name, so a mistyped one would do nothing."""
    for key, value in (options or {}).items():
        if isinstance(value, str) and _takes_only_numbers(cfg, key):
            raise UserError(f"--cfg-options {key}={value}: give a number, True or False")
        if key.partition(".")[0] not in {*cfg, *_RUNNER_KEYS}:
            raise UserError(f"--cfg-options {key}: the config has no {key.partition('.')[0]}")
    try:
        cfg.merge_from_dict(options or {})
    except (KeyError, TypeError, IndexError) as error:
        raise UserError(f"--cfg-options does not fit the config: {error}") from error


_CHATTER = re.compile(
    "will be deprecated|is skipped since|is duplicate|is the alias of|resumed key"
)
_BUILDERS = {
    *("from_cfg", "build_from_cfg", "build_dataloader", "build_optim_wrapper"),
    *("build_train_loop", "build_param_scheduler", "build_evaluator", "scale_lr"),
}
_stock_load = CheckpointLoader.load_checkpoint


def _load_without_code(read: dict, filename: str, *arguments: Any, **options: Any) -> dict:
    if filename in read:
        checkpoint = read.pop(filename)
    elif "://" not in filename:
        checkpoint = read_checkpoint(filename)
    else:
        # torch.hub would unpickle the downloaded file without restriction.
        reading = patch("torch.load", lambda file, *_, **__: read_checkpoint(file))
        with naming_failed_download(filename), reading:
            checkpoint = _stock_load(filename, *arguments, **options)
    checkpoint.get("meta", {}).pop("config", None)  # Runner.resume would execute it.
    return checkpoint


@contextmanager
def naming_bad_settings() -> Iterator[None]:
    """A mistake in a config surfaces while a component or a loader is being built."""
    try:
        yield
    except UserError:
        raise
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        frames = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if frames.isdisjoint(_BUILDERS):
            raise
        cause = " ".join(map(str, error.args)).partition(". Please check")[0]
        raise UserError(f"Correct the config or --cfg-options: {cause}") from error


@contextmanager
def quiet_runner(cfg: Config, read: dict[str, dict] | None = None) -> Iterator[Runner]:
    """The stock runner, for use inside another program.

    Its full log goes to its file, and only warnings go to standard error. It writes no config,
    shares no state with earlier runners, and reads checkpoints without running their code.

    Args:
        read: Checkpoints that are in memory already, by path. Each is removed as it is used.
    """
    cfg = cfg.copy()
    stop_formatting(cfg)
    if is_distributed() and cfg.get("train_cfg"):  # Testing needs no wrapper round the model.
        cfg.launcher = "pytorch"
    # Loggers, message hubs and visualisers are global by name.
    cfg.experiment_name = f"run-{uuid.uuid4().hex[:8]}"
    if cfg.get("visualizer"):
        cfg.visualizer = {**cfg.visualizer, "name": cfg.experiment_name}
    with (
        naming_bad_settings(),
        patch.object(logging, "raiseExceptions", False),  # A full disk would fail each line.
        patch.object(CheckpointLoader, "load_checkpoint", partial(_load_without_code, read or {})),
    ):
        with redirect_stdout(io.StringIO()), patch.object(Runner, "dump_config"):
            runner = Runner.from_cfg(cfg)
        console, *files = runner.logger.handlers
        console.setStream(sys.stderr)
        console.setLevel(logging.WARNING if is_main_process() else logging.ERROR)
        console.setFormatter(logging.Formatter())
        console.addFilter(lambda record: not _CHATTER.search(record.getMessage()))
        try:
            yield runner
        finally:
            console.setLevel(logging.CRITICAL)
            for handler in files:
                runner.logger.removeHandler(handler)
                with suppress(OSError):
                    handler.close()
