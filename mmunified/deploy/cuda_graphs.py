"""Replays a part of a network as one CUDA graph, in place of a launch for each of its kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

_MOST_GRAPHS = 8  # Each keeps its activations' memory.


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Any


class Replayed:
    """A function of nested CUDA tensors that never waits for them, and changes none.

    A combination of shapes is recorded the second time that it comes, so the first is its warm-up.
    """

    def __init__(self, function: Callable) -> None:
        self.function = function
        self._seen: set[tuple] = set()
        self._recordings: dict[tuple, _Recording] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, _ = tree_flatten(arguments)
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        if key not in self._recordings:
            if key not in self._seen or len(self._recordings) >= _MOST_GRAPHS:
                self._seen.add(key)
                return self.function(*arguments)
            self._recordings[key] = self._record(arguments)
        recording = self._recordings[key]
        for own, given in zip(recording.inputs, leaves, strict=True):
            if isinstance(own, Tensor):
                own.copy_(given)
        recording.graph.replay()
        return tree_map_only(Tensor, torch.clone, recording.outputs)  # The next replay overwrites.

    def _record(self, arguments: tuple) -> _Recording:
        inputs, graph = tree_map_only(Tensor, torch.clone, arguments), torch.cuda.CUDAGraph()
        torch.clear_autocast_cache()  # The graph must not read a cast that is freed later.
        # A loader's threads may go on calling CUDA.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = self.function(*inputs)
        torch.clear_autocast_cache()
        return _Recording(graph, tree_flatten(inputs)[0], outputs)
