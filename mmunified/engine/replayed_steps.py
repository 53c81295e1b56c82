"""Training on one GPU: a network's forward and backward passes, each as one CUDA graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from mmunified.host.runner import bare_model
from mmunified.ops.cuda_graphs import Replayed, capturing, tensors_in, wants_graphs
from mmunified.ops.norm_silu import fusing

_OWN_PACKAGES = ("torch", "mmunified")


class _Method(nn.Module):
    """A model's method as a module, with the parts that it uses."""

    def __init__(self, method: Callable, parts: list[nn.Module]) -> None:
        super().__init__()
        self.method, self.parts = method, nn.ModuleList(parts)

    def forward(self, *arguments: Any) -> Any:
        with fusing(self):
            return self.method(*arguments)


@dataclass
class _Recording:
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]
    upstream: dict[int, Tensor]  # the gradient of each output that has one
    gradients: tuple[Tensor, ...]  # of the weights
    replays: int = 0


class _Replay(torch.autograd.Function):
    """``make_graphed_callables`` hands out its own buffers, which spoils accumulated gradients."""

    @staticmethod
    def forward(ctx: Any, recording: _Recording, given: list[Tensor], *weights: Tensor) -> tuple:
        for own, x in zip(recording.inputs, given, strict=True):
            own.copy_(x)
        recording.forward.replay()
        recording.replays += 1
        ctx.recording, ctx.replays = recording, recording.replays
        outputs = [x.clone() for x in recording.outputs]
        ctx.mark_non_differentiable(
            *(x for n, x in enumerate(outputs) if n not in recording.upstream)
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple:
        recording = ctx.recording
        if ctx.replays != recording.replays:
            raise RuntimeError("A graph holds one pass at a time: set default_hooks.graphs=None")
        recording.replays += 1
        for index, own in recording.upstream.items():
            own.copy_(upstream[index])
        recording.backward.replay()
        return None, None, *torch._foreach_mul(recording.gradients, 1)


class ReplayedInTraining(Replayed):
    """A ``_Method`` whose tensors need no gradients, and whose weights do."""

    most_graphs = 1
    function: _Method

    def _state(self) -> Any:
        if not torch.is_grad_enabled():
            return None
        modes = tuple(module.training for module in self.function.modules())
        weights = tuple(weight.data_ptr() for weight in self._weights().values())
        return torch.is_autocast_enabled(), modes, weights

    def _weights(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.function.named_parameters() if x.requires_grad}

    def _record(self, arguments: tuple, options: dict) -> Callable[[list[Tensor]], Any]:
        assert self._memory
        weights = self._weights()
        # The weights' own autograd nodes belong to another stream, which a graph cannot wait for.
        aliases = {name: x.detach().requires_grad_() for name, x in weights.items()}
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with capturing(forward, *self._memory):
            result = torch.func.functional_call(self.function, aliases, arguments)
        outputs, layout = tree_flatten(result)
        upstream = {n: torch.empty_like(x) for n, x in enumerate(outputs) if x.requires_grad}
        with capturing(backward, *self._memory), torch.autocast("cuda", enabled=False):
            gradients = torch.autograd.grad(
                [outputs[n] for n in upstream],
                list(aliases.values()),
                list(upstream.values()),
                allow_unused=True,
            )
        pairs = [
            pair for pair in zip(weights.values(), gradients, strict=True) if pair[1] is not None
        ]
        used, gradients = zip(*pairs, strict=True)
        outputs = [x.detach() for x in outputs]
        recording = _Recording(
            forward, backward, tensors_in(arguments), outputs, upstream, gradients
        )
        return lambda given: tree_unflatten(_Replay.apply(recording, given, *used), layout)


def replay_training(model: Any) -> str | None:
    """Replaces the method that ``model.steady_part()`` names, and returns that name.

    Other packages' layers might draw numbers or keep state in Python, which a graph would freeze.
    """
    if not hasattr(model, "steady_part") or not wants_graphs(next(model.parameters()).device):
        return None
    name, parts = model.steady_part()
    method = _Method(getattr(model, name), parts)
    if any(type(one).__module__.split(".")[0] not in _OWN_PACKAGES for one in method.modules()):
        return None
    if not any(weight.requires_grad for weight in method.parameters()):
        return None
    setattr(model, name, ReplayedInTraining(method))
    return name


@HOOKS.register_module()
class ReplayedStepsHook(Hook):
    """In a run on one GPU, replays the part of a model whose shapes are the same at each step."""

    priority = "LOWEST"  # after other hooks have copied or pretrained the model

    def before_train(self, runner: Runner) -> None:
        self._name = None if runner.distributed else replay_training(bare_model(runner))

    def after_train(self, runner: Runner) -> None:
        if self._name:
            delattr(bare_model(runner), self._name)
