"""What we need of MMEngine's runner, and it has no public way to ask for."""

import io
import logging
import re
import sys
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from inspect import signature
from typing import Any
from unittest.mock import patch

from mmengine.config import Config
from mmengine.model import is_model_wrapper
from mmengine.runner import CheckpointLoader, Runner

from mmunified.errors import UserError, naming_failed_download
from mmunified.host.checkpoints import read_checkpoint


def bare_model(runner: Runner) -> Any:
    """The model without its distributed wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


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


# Top-level settings that MMEngine's runner reads, whether or not a config has them.
_RUNNER_KEYS = {
    *signature(Runner).parameters,
    *("compile", "sync_bn", "find_unused_parameters", "model_wrapper_cfg"),
    *("activation_checkpointing", "efficient_conv_bn_eval"),
}


def merge_overrides(cfg: Config, options: dict | None) -> None:
    """MMEngine takes any name, so a mistyped one would do nothing."""
    for key in options or {}:
        if key.partition(".")[0] not in {*cfg, *_RUNNER_KEYS}:
            raise UserError(f"--cfg-options {key}: the config has no {key.partition('.')[0]}")
    try:
        cfg.merge_from_dict(options or {})
    except (KeyError, TypeError, IndexError) as error:
        raise UserError(f"--cfg-options does not fit the config: {error}") from error


_CHATTER = re.compile("will be deprecated|is skipped since|is duplicate|is the alias of")
_stock_load = CheckpointLoader.load_checkpoint


def _load_without_code(filename: str, *arguments: Any, **options: Any) -> dict:
    if "://" not in filename:
        checkpoint = read_checkpoint(filename)
    else:
        with naming_failed_download(filename):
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
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        frames = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if frames.isdisjoint({"build_from_cfg", "build_dataloader", "build_optim_wrapper"}):
            raise
        cause = " ".join(map(str, error.args)).partition(". Please check")[0]
        raise UserError(f"Correct the config or --cfg-options: {cause}") from error


@contextmanager
def quiet_runner(cfg: Config) -> Iterator[Runner]:
    """The stock runner, for use inside another program.

    Its full log goes to its file, and only warnings go to standard error. It writes no config,
    shares no state with earlier runners, and reads local checkpoints without running their code.
    """
    cfg = cfg.copy()
    stop_formatting(cfg)
    # Loggers, message hubs and visualisers are global by name.
    cfg.experiment_name = f"run-{uuid.uuid4().hex[:8]}"
    if cfg.get("visualizer"):
        cfg.visualizer = {**cfg.visualizer, "name": cfg.experiment_name}
    with (
        naming_bad_settings(),
        patch.object(CheckpointLoader, "load_checkpoint", _load_without_code),
    ):
        with redirect_stdout(io.StringIO()), patch.object(Runner, "dump_config"):
            runner = Runner.from_cfg(cfg)
        console, *files = runner.logger.handlers
        console.setStream(sys.stderr)
        console.setLevel(logging.WARNING)
        console.setFormatter(logging.Formatter())
        console.addFilter(lambda record: not _CHATTER.search(record.getMessage()))
        try:
            yield runner
        finally:
            console.setLevel(logging.CRITICAL)
            for handler in files:
                runner.logger.removeHandler(handler)
                handler.close()
