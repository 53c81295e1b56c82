"""Folds BatchNorm and implicit knowledge into the layers beside them.

Neighbours are found in a trial pass, not from classes or names. Each call is folded by itself: a
layer that levels share becomes one copy per level if they need different weights.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import torch
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from mmunified.deploy import fold_affine
from mmunified.deploy.fold_affine import Affine, can_absorb_after, can_absorb_before, twin
from mmunified.deploy.fold_trace import Call, Value, trace
from mmunified.errors import UserError
from mmunified.implicit import ImplicitKnowledge, ImplicitPointwise
from mmunified.implicit.in_turn import InTurn
from mmunified.implicit.neck import ProjectedConcatenation

Model = TypeVar("Model", bound=nn.Module)

# Classes known to do nothing else; a subclass may, say, standardise its weight. They go by name so
# that timm need not be imported.
_LIBRARIES = ("torch", "mmengine", "mmcv", "mmdet", "timm")
_LAYERS = ("Conv1d", "Conv2d", "Conv3d", "Conv2dSame", "Conv2dAdaptivePadding", "Linear")
_NORMS = (
    *("BatchNorm1d", "BatchNorm2d", "BatchNorm3d"),
    *("SyncBatchNorm", "_BatchNormXd", "FrozenBatchNorm2d"),
)
_TRIAL_SIZES = (64, 256)  # Detectors that pick their queries among the cells need the larger.


@torch.no_grad()
def fold(model: Model, *inputs: Any) -> Model:
    """Rewrites a model in place for inference, with the same outputs up to rounding.

    Args:
        model: In evaluation mode. It can no longer be trained, or load its own checkpoints.
        inputs: For the trial pass, ``model(*inputs)``. A detector needs none.
    """
    if model.training:
        raise UserError("Only a model in evaluation mode can be folded: call model.eval() first")
    _replace(model, _simplified)
    _separate_shared_layers(model)
    calls = _trial(model, inputs)
    by_module = defaultdict(list)
    for call in calls:
        if isinstance(call.operation, nn.Module):
            by_module[call.operation].append(call)
    _Folder().fold(calls)
    folded, callers = {}, _callers(model)
    for module, uses in by_module.items():
        turns = [call.operation for call in uses]
        folded[module] = turns[0] if len(set(turns)) == 1 else InTurn(turns, callers[module])
    _replace(model, folded.get)
    return model.eval()


def _callers(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each module, the one whose every call begins a pass through it.

    A detector's ``predict`` and its dense head can be called without the detector's ``forward``.
    """
    heads = [getattr(model, name, None) for name in ("bbox_head", "rpn_head")]
    return {inner: outer for outer in (model, *filter(None, heads)) for inner in outer.modules()}


def _replace(parent: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    """Swaps each descendant for its replacement, and looks inside those that have none."""
    for name, child in parent._modules.items():  # named_children() would skip repeats
        if child is None:
            continue
        new = replacement(child)
        if new is None:
            _replace(child, replacement)
        else:
            parent._modules[name] = new


def _is_one_of(module: Any, names: tuple[str, ...]) -> bool:
    return type(module).__name__ in names and type(module).__module__.split(".")[0] in _LIBRARIES


def _is_layer(module: Any) -> bool:
    return _is_one_of(module, _LAYERS) and isinstance(module.weight, nn.Parameter)


def _is_constant_map(module: Any) -> bool:
    if _is_one_of(module, _NORMS):
        return not module.training and module.running_var is not None
    return isinstance(module, Affine)


def _simplified(module: Any) -> nn.Module | None:
    """The module in terms of plain layers and constants."""
    if isinstance(module, ImplicitPointwise):
        return module.folded()
    if isinstance(module, ProjectedConcatenation):
        return Affine(*module.effective_parameters())
    if isinstance(module, ImplicitKnowledge):
        return Affine.of_knowledge(module)
    if _is_one_of(module, ("BatchNormAct2d",)) and module.running_var is not None:
        return nn.Sequential(Affine.of_batch_norm(module), module.drop, module.act)
    return None


def _separate_shared_layers(model: nn.Module) -> None:
    """Gives each holder of a shared layer its own, which spares them taking turns."""
    seen = set()

    def separate(module: nn.Module) -> nn.Module | None:
        repeated = module in seen and _is_layer(module)
        seen.add(module)
        return twin(module) if repeated else None

    _replace(model, separate)


def _trial(model: nn.Module, inputs: tuple) -> list[Call]:
    leaves = [module for module in model.modules() if _is_layer(module) or _is_constant_map(module)]
    if inputs:
        return trace(partial(model, *inputs), leaves)
    for size in _TRIAL_SIZES:
        try:
            return trace(partial(model, *_blank_batch(model, size), mode="predict"), leaves)
        except Exception as error:  # It may need text or proposals, and still works unfolded.
            reason = repr(error)
    warnings.warn(
        f"BatchNorm was not folded, as {type(model).__name__} failed on a blank image: {reason}. "
        "Give fold() the model's inputs",
        stacklevel=2,
    )
    return []


def _blank_batch(detector: nn.Module, size: int) -> tuple[Tensor, list[DetDataSample]]:
    keys = ("img_shape", "ori_shape", "pad_shape", "batch_input_shape")
    meta: dict[str, tuple] = {**dict.fromkeys(keys, (size, size)), "scale_factor": (1.0, 1.0)}
    meta["border"] = (0, size, 0, size)  # for CenterNet
    return next(detector.parameters()).new_zeros(1, 3, size, size), [DetDataSample(metainfo=meta)]


def _acts_on_channels(call: Call | None) -> bool:
    """Whether ``call`` is a layer whose channels are axis 1. A linear layer's are the last."""
    if call is None or not _is_layer(call.operation):
        return False
    return call.inputs[0].tensor.dim() == call.operation.weight.dim()


def _sole_source(value: Value) -> Call | None:
    """The producer of a value that has only one reader."""
    return value.producer if len(value.readers) == 1 else None


class _Folder:
    """Sets the ``operation`` of each call to the module that should run in its place."""

    def __init__(self) -> None:
        # Cached, so that calls which are folded alike go on sharing one module.
        self.of_batch_norm = cache(Affine.of_batch_norm)
        self.absorb_after = cache(fold_affine.absorb_after)
        self.absorb_before = cache(fold_affine.absorb_before)
        self.identity = cache(lambda affine: nn.Identity())

    def fold(self, calls: list[Call]) -> None:
        maps = [
            (call, op if isinstance(op, Affine) else self.of_batch_norm(op))
            for call in calls
            if _is_constant_map(op := call.operation)
        ]
        # In these orders, a chain of maps folds link by link.
        left = [pair for pair in maps if not self._into_producer(*pair)]
        for call, affine in reversed(left):
            if not self._into_readers(call, affine):
                self._into_concatenated(call, affine)

    def _into_producer(self, call: Call, affine: Affine) -> bool:
        source = _sole_source(call.inputs[0])
        if not source or not _acts_on_channels(source):
            return False
        if not can_absorb_after(source.operation, affine):
            return False
        source.operation = self.absorb_after(source.operation, affine)
        call.operation, call.outputs[0].producer = self.identity(affine), source
        return True

    def _into_readers(self, call: Call, affine: Affine) -> bool:
        (before,), readers = call.inputs, call.outputs[0].readers
        fits = all(_acts_on_channels(r) and can_absorb_before(r.operation, affine) for r in readers)
        if not readers or not fits or before.overwritten:
            return False
        for reader in readers:
            reader.operation = self.absorb_before(reader.operation, affine)
        call.operation = self.identity(affine)
        before.readers = [reader for reader in before.readers if reader is not call] + readers
        return True

    def _into_concatenated(self, call: Call, affine: Affine) -> None:
        """Folds a map of [a, b, ...] into those parts that come straight from a layer."""
        joint = _sole_source(call.inputs[0])
        if not joint or joint.operation is not torch.cat or affine.mixes:
            return
        widths = [part.tensor.shape[1] for part in joint.inputs]
        sources = [_sole_source(part) for part in joint.inputs]
        if sum(widths) != len(affine.shift) or not any(map(_acts_on_channels, sources)):
            return
        scale, shift = affine.scale.clone(), affine.shift.clone()
        for source, *part in zip(sources, scale.split(widths), shift.split(widths), strict=True):
            if source and _acts_on_channels(source):
                source.operation = self.absorb_after(source.operation, Affine(*part))
                part[0].fill_(1)
                part[1].zero_()
        rest = Affine(scale, shift)
        call.operation = rest if rest.scales or rest.shifts else self.identity(affine)
