"""BatchNorm that does not leak.

Batch statistics would carry each target into its context. Here they come from a few reference
patches of the batch before, which pass through the network too and take no part in the loss. The
gradient flows through them, so the weights learn as they do under ordinary BatchNorm.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode


def learning_norms(network: nn.Module) -> list[_BatchNorm]:
    """The BatchNorm layers that now use batch statistics."""
    return [m for m in network.modules() if isinstance(m, _BatchNorm) and m.training]


class ReferenceStatistics(TorchFunctionMode):
    """Within it, batch statistics are those of the last ``count`` samples.

    It replaces the function and not the layers, so it holds for their subclasses too.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **kwargs)

    def _normalise(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        reference, axes = x[-self.count :].float(), [0, *range(2, x.dim())]
        mean = reference.mean(axes, keepdim=True)
        variance = (reference - mean).square().mean(axes, keepdim=True)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach().flatten(), momentum)
            running_var.lerp_(variance.detach().flatten(), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight.view_as(mean))
        shift = (0 if bias is None else bias.view_as(mean)) - mean * scale
        return x * scale.to(x.dtype) + shift.to(x.dtype)


@torch.no_grad()
def recompute_statistics(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """Gives the learning BatchNorm layers the mean statistics of all ranks' ``batches``."""
    norms = [norm for norm in learning_norms(network) if norm.track_running_stats]
    momenta = [norm.momentum for norm in norms]
    for number, batch in enumerate(batches if norms else (), start=1):
        for norm in norms:
            norm.momentum = 1 / number
        network(batch)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
        all_reduce(norm.running_mean, "mean")
        all_reduce(norm.running_var, "mean")
