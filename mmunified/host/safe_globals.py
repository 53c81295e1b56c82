"""Lets `torch.load` read MMEngine's checkpoints from torch 2.6, without letting files run code.

They hold the log's history: `HistoryBuffer` objects, NumPy arrays, and references to the buffer's
own methods, which pickle writes as calls of `getattr`.
"""

from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer


class UnsafeContent(UnpicklingError):
    """A file holds more than data. The message says what."""


def _history_statistic(owner: object, name: str) -> Callable:
    """Stands in for `getattr`, through which a file could reach any function."""
    if owner is not HistoryBuffer or name not in ("min", "max", "current", "mean"):
        raise UnsafeContent(f"the attribute {name!r} of {owner!r}")
    return getattr(HistoryBuffer, name)


# Keyed by the name in the file. NumPy 2 renamed `core`, and files move between versions.
SAFE_GLOBALS: dict[str, Any] = {
    "builtins.bytes": bytes,
    "builtins.getattr": _history_statistic,
    "mmengine.config.config.ConfigDict": ConfigDict,
    "mmengine.logging.history_buffer.HistoryBuffer": HistoryBuffer,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
    "numpy._core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
    "numpy.core.multiarray.scalar": np.float64().__reduce__()[0],
    "numpy._core.multiarray.scalar": np.float64().__reduce__()[0],
}

if torch.__version__ >= "2.6":
    torch.serialization.add_safe_globals(
        [(value, name) for name, value in SAFE_GLOBALS.items()]
        + [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    )
