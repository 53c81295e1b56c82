"""Replays a part of a network as one CUDA graph, in place of a launch for each of its kernels."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

GRAPHS_VARIABLE = "MMUNIFIED_CUDA_GRAPHS"
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ONE_AT_A_TIME = RLock()  # Threads may share a model, and a graph has one place for its inputs.


def wants_graphs(device: torch.device) -> bool:
    """Only on request, as neither graphs nor our Triton kernels have been run on a GPU."""
    return device.type == "cuda" and os.environ.get(GRAPHS_VARIABLE) == "1"


def tensors_in(values: Any) -> list[Tensor]:
    return [x for x in tree_flatten(values)[0] if isinstance(x, Tensor)]


class HostUse(TorchDispatchMode):
    """Notes the operations that a graph cannot hold: they read a value, or data on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        waits: set = _VALUE_DEPENDENT.intersection(func.tags)
        if func is torch.ops.aten.index.Tensor:  # Only a mask makes the shape depend on values.
            waits = {x.dtype for x in given[1:]} & {torch.bool, torch.uint8}
        copies = func is torch.ops.aten.lift_fresh.default and result.is_cuda
        # Kernels take a lone number from the CPU as an argument, and attention returns its seed so.
        on_host = any(x.is_cpu and x.dim() for x in given + made)
        if waits or copies or on_host or (made and made[0].is_cpu):
            self.found.add(str(func))
        return result


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any, stream: Any) -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()  # Freeing another graph would spoil this one.
    torch.clear_autocast_cache()  # The graph must not read a cast that is freed later.
    try:
        # A loader's threads may go on calling CUDA.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    finally:
        torch.clear_autocast_cache()
        if collecting:
            gc.enable()


class Replayed:
    """A function of nested CUDA tensors that changes none, called without gradients.

    A combination of shapes is recorded the second time that it comes. A function that turns out to
    use the CPU is simply called, and so is any while memory is short.
    """

    most_graphs = 16

    def __init__(self, function: Callable) -> None:
        self.function = function
        self.recordings: dict[tuple, Callable[[list[Tensor]], Any]] = {}
        self._seen: set[tuple] = set()
        self._is_recording = True
        self._memory: tuple[Any, Any] | None = None  # Graphs run in turn, and so share a pool.

    def __reduce__(self) -> tuple:
        """A copy records its own graphs."""
        return type(self), (self.function,)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        leaves, _ = tree_flatten((arguments, options))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        in_turn = torch.cuda.current_stream() == torch.cuda.default_stream(tensors[0].device)
        if not in_turn or (state := self._state()) is None:
            return self.function(*arguments, **options)
        key = state, *options, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        with _ONE_AT_A_TIME:
            if key in self.recordings:
                return self.recordings[key](tensors)
            if self._is_recording and key in self._seen:
                return self._call_and_record(key, arguments, options)
        result = self.function(*arguments, **options)
        if self._is_recording:
            self._seen.add(key)
        return result

    def _state(self) -> Any:
        """What a graph depends on besides the shapes, or None if none can be used."""
        if torch.is_grad_enabled():
            return None
        return torch.is_autocast_enabled(), torch.is_inference_mode_enabled()

    def _call_and_record(self, key: tuple, arguments: tuple, options: dict) -> Any:
        with HostUse() as uses:
            result = self.function(*arguments, **options)
        self._is_recording = not uses.found and _has_room()
        if self._is_recording:
            self._memory = self._memory or (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
            own = tree_map_only(Tensor, lambda x: x.detach().clone(), (arguments, options))
            self.recordings[key] = self._record(*own)
            self._is_recording = len(self.recordings) < self.most_graphs
        return result

    def _record(self, arguments: tuple, options: dict) -> Callable[[list[Tensor]], Any]:
        assert self._memory
        graph, inputs = torch.cuda.CUDAGraph(), tensors_in((arguments, options))
        with capturing(graph, *self._memory):
            outputs = self.function(*arguments, **options)

        def replay(given: list[Tensor]) -> Any:
            for own, x in zip(inputs, given, strict=True):
                own.copy_(x)
            graph.replay()
            return tree_map_only(Tensor, torch.clone, outputs)  # The next replay overwrites them.

        return replay


def _has_room() -> bool:
    """A graph keeps its activations' memory, and calls outside it need as much again."""
    free, _ = torch.cuda.mem_get_info()
    return 3 * torch.cuda.max_memory_allocated() < free + torch.cuda.memory_reserved()
