"""Runs a parsed command line."""

import json
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from pkgutil import resolve_name
from typing import Any

import torch
from mmengine.config import DictAction
from mmengine.dist import is_main_process
from PIL.Image import DecompressionBombWarning

from mmunified.cli import printing
from mmunified.errors import UserError, printable
from mmunified.host.distributed import join_ranks

# Each command's workflow, as MODULE:FUNCTION so that only it is imported, and how its result reads.
COMMANDS: dict[str, tuple[str, Callable[[dict], str]]] = {
    "demo": ("demo:demo", printing.demo),
    "check": ("check:check", printing.check),
    "train": ("train:train", printing.train),
    "test": ("evaluate:evaluate", printing.test),
    "predict": ("predict:predict", printing.predict),
    "export": ("export:export", printing.export),
    "bench": ("bench:bench", printing.bench),
    "probe": ("probe:probe", printing.probe),
    "proposals": ("proposals:proposals", printing.proposals),
    "compress": ("compress:compress", printing.compress),
    "ensemble": ("ensemble:ensemble", printing.fields),
    "convert": ("convert:convert", printing.fields),
    "plot-implicit": ("plot_implicit:plot_implicit", printing.figure),
    "list": ("zoo:list_models", printing.models),
    "info": ("info:info", printing.fields),
    "build-ops": ("build_ops:build_ops", printing.fields),
}


def run(arguments: Namespace) -> int:
    """The exit status: 2 for a user's mistake, 1 if some inputs failed, 130 if interrupted."""
    options = vars(arguments).copy()
    command = options.pop("command")
    workflow, describe = COMMANDS[command]
    as_json = options.pop("json", False)
    if not sys.warnoptions:  # The host stack's deprecations are nothing that a user can mend.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "pkg_resources is deprecated")
        warnings.simplefilter("ignore", DecompressionBombWarning)  # We have a limit of our own.
        warnings.filterwarnings("ignore", module="mmengine|mmdet|mmcv|torch")
    try:
        device = options.pop("device", "cpu")
        if device != "cpu" and not torch.cuda.is_available():
            raise UserError(f"--device {device}: PyTorch finds no such GPU. Use --device cpu")
        if join_ranks() and command not in ("train", "test"):
            raise UserError(f"`{command}` uses one process: run it without torchrun")
        if "cfg_options" in options:
            options["cfg_options"] = _parse_overrides(options["cfg_options"])
        with redirect_stdout(sys.stderr):  # Standard output is for the result alone.
            result = resolve_name(f"mmunified.workflows.{workflow}")(**options)
    except UserError as error:
        # An error from a loader process arrives behind that process's traceback.
        message = str(error).rpartition("UserError: ")[2].strip()
        print(f"mmunified: {printable(message)}", file=sys.stderr)
        return 2
    except (AttributeError, TypeError) as error:  # Some settings are first read during the run.
        if not options.get("cfg_options") or sys.flags.dev_mode:
            raise
        message = f"{error}. Check --cfg-options {' '.join(options['cfg_options'])}"
        print(f"mmunified: {printable(message)} (PYTHONDEVMODE=1 shows where)", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("mmunified: interrupted", file=sys.stderr)
        return 130
    if is_main_process():
        print(json.dumps(result) if as_json else printable(describe(result)))
    return 1 if result.get("failed") else 0


def _parse_overrides(pairs: list[str]) -> dict[str, Any]:
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise UserError(f"--cfg-options takes KEY=VALUE, not {malformed[0]!r}")
    parsed = Namespace()
    try:
        DictAction([], "options")(None, parsed, pairs)
    except AssertionError as error:
        raise UserError(f"--cfg-options: {error}") from error
    return parsed.options
