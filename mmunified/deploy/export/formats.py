"""The table of formats, and what they share."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmunified.errors import UserError

Arrays = dict[str, np.ndarray]
SUFFIXES = {"onnx": ".onnx", "openvino": ".xml", "tensorrt": ".engine"}
_STEM = "model"  # of the file in a folder


class Session(NamedTuple):
    """A loaded export."""

    run: Callable[[Arrays], Arrays]
    device: str


def format_module(name: str) -> Any:
    """It has ``PACKAGES``, ``convert(onnx, path, description)``, ``described`` and ``start``."""
    return importlib.import_module(f"{__package__}.{name}_format")


def format_of(path: Path) -> str | None:
    return next((name for name, end in SUFFIXES.items() if path.suffix == end), None)


def file_for(out: Path, name: str) -> Path:
    """``out`` is the file, or else its folder."""
    return out if format_of(out) else out / f"{_STEM}{SUFFIXES[name]}"


def files_of(path: Path) -> list[Path]:
    """The export, and the file that may go with it."""
    beside = {"onnx": Path(f"{path}.data"), "tensorrt": Path(f"{path}.json")}
    return [path, beside.get(str(format_of(path)), path.with_suffix(".bin"))]


def find_export(path: str | Path) -> Path | None:
    """The export that a file or a folder stands for. None for a checkpoint."""
    path = Path(path)
    if not os.path.isdir(path):
        return path if format_of(path) else None
    found = [file for end in SUFFIXES.values() if (file := path / f"{_STEM}{end}").is_file()]
    if len(found) > 1:
        raise UserError(f"{path} holds several exports: name one, such as {found[0]}")
    return found[0] if found else None


def runtime(package: str, extra: str) -> Any:
    """Imports it. ONNX Runtime, OpenVINO and NNCF report their use unless they are told not to."""
    for variable in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"):
        os.environ.setdefault(variable, "1")
    try:
        return importlib.import_module(package)
    except ImportError as error:
        remedy = f"in your clone of mmunified, run pip install '.[{extra}]'"
        if package == "onnxruntime" and sys.version_info >= (3, 15):
            remedy += ". If it has no build for your Python, use 3.14 or --format openvino"
        raise UserError(f"This needs {package}: {remedy}") from error


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """For loading. Each runtime has exceptions of its own, with no common base."""
    if not os.path.isfile(path):
        raise UserError(f"{path} does not exist. Check the path")
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot load {path}: {last_line(error)}. Copy all of its files, or export it again"
        ) from error


def last_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[-1].rstrip(". ")[-300:]
