"""Reads checkpoints without running code from them.

`torch.load(weights_only=True)` will not do: before torch 2.6 it can be escaped (CVE-2025-32434),
and takes no list of further classes. So torch is handed an unpickler that knows only plain data.
"""

import codecs
import io
import pickle
import types
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import load as _torch_load  # which `quiet_runner` replaces for a download

from mmunified.errors import UserError
from mmunified.host.safe_globals import SAFE_GLOBALS, UnsafeContent

_ZIP_MAGIC = b"PK\x03\x04"
# The format before torch 1.6, which much of mmdet's model zoo has, opens with a pickled number.
_OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_MOST_REPEATED_BYTES = 2**20


def _plain_dtype(code: str, *flags: bool) -> np.dtype:
    """An array of objects could be filled with raw pointers."""
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "biufcSU":
        raise UnsafeContent(f"a NumPy array of type {dtype}")
    return dtype


def _array_of(buffer: bytes, dtype: np.dtype, shape: tuple, order: Any) -> np.ndarray:
    """How NumPy pickles an array from protocol 5."""
    return np.frombuffer(buffer, _plain_dtype(dtype.str)).reshape(shape, order=order)


def _empty_array(*placeholders: object) -> np.ndarray:
    """NumPy pickles an array as an empty one, followed by its dtype and contents."""
    return np.empty(0)


def _stored_tensor(*parts: Any) -> torch.Tensor:
    """With strides of 0, a few bytes could stand for a tensor that fills memory once it is read."""
    tensor = torch._utils._rebuild_tensor_v2(*parts)
    if tensor.nbytes > max(tensor.untyped_storage().nbytes(), _MOST_REPEATED_BYTES):
        raise pickle.UnpicklingError("a tensor is larger than its data")
    return tensor


_DATA_GLOBALS: dict[str, Any] = {
    **SAFE_GLOBALS,
    "numpy.dtype": _plain_dtype,
    "numpy.ndarray": _empty_array,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy.core.numeric._frombuffer": _array_of,
    "numpy._core.numeric._frombuffer": _array_of,
    "builtins.bytes": lambda: b"",  # the content of an empty array, before protocol 3
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # how pickle 2 writes bytes
    "builtins.set": set,
    "collections.Counter": Counter,
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_tensor_v2": _stored_tensor,
    **{str(value): value for value in vars(torch).values() if type(value) is torch.dtype},
}


def read_checkpoint(path: str | Path, stand_ins: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Load what `torch.save` wrote, on the CPU.

    Args:
        path: The file.
        stand_ins: Inert classes to build in place of others that the file names, by dotted name.
            Their instances must not be callable.
    """
    path = Path(path)
    try:
        content = _read_content(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    reader = _pickle_module({**_DATA_GLOBALS, **(stand_ins or {})})
    try:
        _refuse_torchscript(content)
        # From memory, torch does not try its oldest format, a tar file that it would unpack.
        checkpoint = _torch_load(io.BytesIO(content), "cpu", reader, weights_only=False)
    except UnsafeContent as error:
        raise UserError(
            f"{path} was not loaded: it holds {error}, which could run code. If you trust the "
            "file, load it with PyTorch and save only its state_dict."
        ) from error
    except Exception as error:  # Damage surfaces as almost any exception.
        raise UserError(f"{path} is truncated or damaged. Download or copy it again.") from error
    if not isinstance(checkpoint, dict):
        kind = type(checkpoint).__name__
        raise UserError(f"{path} holds a {kind}. Give a checkpoint, which holds a dict.")
    return checkpoint


def read_pickle(content: bytes, path: Path, stand_ins: Mapping[str, Any]) -> Any:
    """The containers and arrays in a plain pickle from `path`. `stand_ins` are as above."""
    try:
        return _pickle_module({**_DATA_GLOBALS, **stand_ins}).load(io.BytesIO(content))
    except UnsafeContent as error:
        raise UserError(
            f"{path} was not loaded: it holds {error}, which could run code."
        ) from error
    except Exception as error:
        raise UserError(f"{path} is truncated or damaged. Write or copy it again.") from error


def _read_content(path: Path) -> bytes:
    with path.open("rb") as file:
        head = file.read(256)
    if head.startswith(_ZIP_MAGIC) or _OLD_MAGIC in head:
        return path.read_bytes()
    if not head:
        raise UserError(f"{path} is empty. Download or copy it again.")
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
        raise UserError(f"{path} is a web page. Download the checkpoint from its direct link.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    raise UserError(f"{path} is not a PyTorch checkpoint. Give a file that torch.save wrote.")


def _refuse_torchscript(content: bytes) -> None:
    """`torch.load` passes such an archive to `torch.jit.load`, round any unpickler."""
    if content.startswith(_ZIP_MAGIC):
        records = torch._C.PyTorchFileReader(io.BytesIO(content)).get_all_records()
        if "constants.pkl" in records:
            raise UnsafeContent("a TorchScript program")


def _pickle_module(allowed: Mapping[str, Any]) -> types.ModuleType:
    """A twin of `pickle` whose files can name nothing but `allowed`."""

    # The pure Python unpickler, because the C one's opcodes cannot be overridden.
    class Unpickler(pickle._Unpickler):
        read: Callable[[int], bytes]
        stack: list[Any]

        def find_class(self, module: str, name: str) -> Any:
            dotted = f"{'builtins' if module == '__builtin__' else module}.{name}"
            if dotted in allowed:
                return allowed[dotted]
            if not self.read(1):
                raise EOFError("the file ends within a name")
            raise UnsafeContent(f"the Python object {dotted}")

        def load_build(self) -> None:
            # This opcode sets attributes, which on a class or function would outlive the load.
            if callable(self.stack[-2]):
                raise UnsafeContent("a change to a class or function")
            super().load_build()  # type: ignore[misc]

        dispatch = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: load_build}  # type: ignore[dict-item]

    module = types.ModuleType("data_only_pickle")
    vars(module).update(
        Unpickler=Unpickler, load=lambda file, **options: Unpickler(file, **options).load()
    )
    return module
