"""Where `mmunified build-ops` keeps mmcv's compiled ops."""

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import mmcv
import torch

FOLDER_VARIABLE = "MMUNIFIED_OPS_DIR"


def library_path(cuda: bool) -> Path:
    """The path names all that the binary depends on, so an upgrade never meets a stale build."""
    root = os.environ.get(FOLDER_VARIABLE) or Path(sys.prefix, "share", "mmunified", "ops")
    build = f"mmcv-{mmcv.__version__}-torch-{torch.__version__}-{'cuda' if cuda else 'cpu'}"
    return Path(root, build, f"_ext{EXTENSION_SUFFIXES[0]}")


def usable_library() -> Path | None:
    """The build to import, if any. Beside a GPU, a CPU build would fail where substitutes work."""
    if library_path(cuda=True).is_file():
        return library_path(cuda=True)
    if library_path(cuda=False).is_file() and not torch.cuda.is_available():
        return library_path(cuda=False)
    return None
