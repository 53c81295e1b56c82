"""Reads an official file as data. The classes of a pickled model are neither needed nor run."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.yolor.official.architectures import STEP_COUNTER
from mmunified.yolor.official.paper_layout import HEAD

# How a pickle names a class of the reference's own packages.
_OWN_CLASS = re.compile(rb"c((?:models|utils)\.\w+)\n(\w+)\n")
_IGNORED = {
    f".{STEP_COUNTER}": "BatchNorm step counters",
    f"{HEAD}.anchors": "copies of the anchors, in cells",
    "total_ops": "profiler counters",
    "total_params": "profiler counters",
}
_OTHER_ACTIVATIONS = re.compile("mish|relu|gelu|hard", re.IGNORECASE)


@dataclass(frozen=True)
class OfficialFile:
    """What a file holds.

    Attributes:
        weights: By their official keys.
        ignored: The number of tensors that do not affect predictions, by what they are.
        anchors: (4, A, 2) in pixels. Only the paper branch saves them.
        names: The classes, likewise.
    """

    weights: dict[str, Tensor]
    ignored: Counter[str]
    anchors: Tensor | None
    names: list[str] | None


class _Inert:
    """Takes a pickled module's attributes, and does nothing."""


def read_official(path: Path) -> OfficialFile:
    """Reads a training checkpoint of either branch, or a bare state dict."""
    if path.suffix.lower() == ".weights":
        raise UserError(
            f"{path} is a darknet .weights file, which has no implicit vectors. Give the .pt file."
        )
    with warnings.catch_warnings():  # Before 1.6, torch saved each class's source to compare.
        warnings.filterwarnings("ignore", "Couldn't retrieve source code")
        checkpoint = read_checkpoint(path, _stand_ins(path))
    if "state_dict" in checkpoint and "meta" in checkpoint:
        raise UserError(f"{path} is already an MMEngine checkpoint. Use it as it is.")
    model = checkpoint.get("model", checkpoint)
    entries = model.items() if isinstance(model, dict) else _module_tensors(model, "", path)

    weights, ignored = {}, Counter[str]()
    for key, tensor in entries:
        if not isinstance(tensor, Tensor):
            raise UserError(f"{path} is not a YOLOR file: its entry {key!r} is not a tensor.")
        key = str(key).removeprefix("module.")
        if reason := next((why for end, why in _IGNORED.items() if key.endswith(end)), None):
            ignored[reason] += 1
        elif not tensor.isfinite().all():
            raise UserError(f"{path}: {key} holds NaN or infinity. Give an earlier checkpoint.")
        else:
            weights[key] = tensor
    anchors = weights.pop(f"{HEAD}.anchor_grid", None)
    if anchors is not None:
        if not anchors.numel() or anchors.numel() % 8:
            raise UserError(f"{path} has an unknown architecture: its anchors are not on 4 levels.")
        anchors = anchors.float().reshape(4, -1, 2)
    return OfficialFile(weights, ignored, anchors, _names(model))


def _stand_ins(path: Path) -> dict[str, type]:
    layers = [value for value in vars(torch.nn).values() if isinstance(value, type)]
    classes = {(layer.__module__, layer.__name__) for layer in layers}
    with suppress(OSError):  # read_checkpoint reports it.
        classes |= {(a.decode(), b.decode()) for a, b in _OWN_CLASS.findall(path.read_bytes())}
    return {f"{module}.{name}": type(name, (_Inert,), {}) for module, name in classes}


def _module_tensors(module: Any, prefix: str, path: Path) -> Iterator[tuple[str, Any]]:
    """The state dict of a pickled module. Refuses settings that the tensors would not show."""
    if not isinstance(module, _Inert):
        raise UserError(f"{path} is not a YOLOR file: its model is a {type(module).__name__}.")
    state, kind = vars(module), type(module).__name__
    if _OTHER_ACTIVATIONS.search(kind):
        raise UserError(f"{path}: {prefix[:-1]} is {kind}. Only SiLU models can be converted.")
    if kind.endswith(("BatchNorm2d", "SyncBatchNorm")):
        eps = 1e-4 if "module_list" in prefix else 1e-3
        if state.get("eps") != eps:
            raise UserError(
                f"{path}: {prefix[:-1]} has eps={state.get('eps')}. Only {eps} can be converted."
            )
    for name, tensor in {**state.get("_parameters", {}), **state.get("_buffers", {})}.items():
        if tensor is not None:
            yield prefix + name, tensor
    for name, child in state.get("_modules", {}).items():
        if child is not None:
            yield from _module_tensors(child, f"{prefix}{name}.", path)


def _names(model: Any) -> list[str] | None:
    wrapped = getattr(model, "_modules", {}).get("module")  # by DistributedDataParallel
    names = getattr(model, "names", None) or getattr(wrapped, "names", None)
    if isinstance(names, dict):
        names = [names[index] for index in sorted(names)]
    return [str(name) for name in names] if names else None
