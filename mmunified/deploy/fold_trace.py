"""Records which operation reads which tensor in one real pass of a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_METADATA = {"__get__", "__len__", "dim", "size", "numel", "stride", "is_contiguous"}


@dataclass(eq=False)
class Value:
    """A tensor between two changes. ``producer`` is None for inputs and parameters."""

    tensor: Tensor
    version: int
    producer: "Call | None" = None
    readers: list["Call"] = field(default_factory=list)

    @property
    def overwritten(self) -> bool:
        """Whether the pass went on to change the tensor in place."""
        return _version(self.tensor) != self.version


@dataclass(eq=False)
class Call:
    """One call of a leaf module or a torch function. None stands for an unknown reader."""

    operation: Any
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)


def trace(run: Callable[[], Any], leaves: Iterable[nn.Module]) -> list[Call]:
    """The calls that ``run`` makes, in order, without those inside ``leaves``.

    A leaf whose tensors are also read from outside it is recorded as an unknown reader.
    """
    recorder = _Recorder()
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        for leaf in leaves:
            stack.enter_context(leaf.register_forward_pre_hook(recorder.enter))
            stack.enter_context(leaf.register_forward_hook(recorder.leave, prepend=True))
        with recorder:
            result = run()
    recorder.record(None, result, None)
    for call in recorder.calls:
        if isinstance(call.operation, nn.Module):
            own = [*call.operation.parameters(), *call.operation.buffers()]
            if call.operation in recorder.irregular or any(id(t) in recorder.values for t in own):
                call.operation = None
    return recorder.calls


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.values: dict[int, Value] = {}  # A Value keeps its tensor alive, so ids stay unique.
        self.irregular: set[nn.Module] = set()
        self.in_leaf = False

    def enter(self, leaf: nn.Module, inputs: tuple) -> None:
        self.in_leaf = True

    def leave(self, leaf: nn.Module, inputs: tuple, output: Tensor) -> None:
        if "forward" in vars(leaf) or len(inputs) != 1:  # ConvModule may swap in another forward.
            self.irregular.add(leaf)
        self.record(leaf, inputs, output)
        self.in_leaf = False

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        reads_data = isinstance(result, Tensor) or getattr(func, "__name__", "") not in _METADATA
        if reads_data and not self.in_leaf:
            self.record(func, (args, kwargs), result)
        return result

    def record(self, operation: Any, inputs: Any, outputs: Any) -> None:
        call = Call(operation, [])
        for tensor in _tensors(inputs):
            value = self.values.setdefault(id(tensor), Value(tensor, _version(tensor)))
            value.readers.append(call)
            call.inputs.append(value)
        for tensor in _tensors(outputs):
            self.values[id(tensor)] = Value(tensor, _version(tensor), call)
            call.outputs.append(self.values[id(tensor)])
        self.calls.append(call)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _tensors(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for item in nested:
            yield from _tensors(item)
    elif hasattr(nested, "values") and hasattr(nested, "keys"):  # a dict or a data sample
        yield from _tensors(list(nested.values()))
