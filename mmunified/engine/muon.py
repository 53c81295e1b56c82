"""Muon for convolutional networks. PyTorch's own takes only 2-D weights, and only from 2.9."""

from collections import defaultdict

import torch
from mmdet.registry import OPTIMIZERS
from torch import Tensor

from mmunified.host.precision import fastest_dtype

_QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Each matrix of (N, rows, columns) with its singular values moved close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(fastest_dtype(x.device))
    a, b, c = _QUINTIC
    for _ in range(5):  # Newton-Schulz
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the groups whose ``role`` is "weights"; AdamW for the rest.

    A weight's update is its Nesterov momentum, as a matrix of one row per output, orthogonalised
    and scaled to the size of an AdamW update, so that both kinds of group share one rate.
    ``betas[0]`` is the momentum.
    """

    def load_state_dict(self, state: dict) -> None:
        """Whether the step is fused depends on this machine, and not on the one that saved."""
        groups = [{**group, "fused": self.defaults["fused"]} for group in state["param_groups"]]
        super().load_state_dict({**state, "param_groups": groups})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        for group in groups:
            if group["role"] == "weights":
                self._step_weights(group)
        self.param_groups = [group for group in groups if group["role"] != "weights"]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _step_weights(self, group: dict) -> None:
        momentum, rate = group["betas"][0], group["lr"]
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        for weight in weights:
            if not self.state[weight]:  # AdamW expects a step in every state that it loads.
                self.state[weight].update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        gradients = [weight.grad for weight in weights]
        averages = [self.state[weight]["exp_avg"] for weight in weights]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
        by_shape = defaultdict(list)  # Equal shapes are orthogonalised together.
        for pair in zip(weights, torch._foreach_lerp(gradients, averages, momentum), strict=True):
            # Input channels go last, as they lie in memory. Column order changes nothing.
            by_shape[pair[0].shape].append([x.movedim(1, -1) for x in pair])
        for pairs in by_shape.values():
            alike, directions = zip(*pairs, strict=True)
            stacked = torch.stack(directions)
            updates = orthogonalise(stacked.flatten(2)).to(stacked.dtype)
            size = 0.2 * max(updates.shape[1:]) ** 0.5
            torch._foreach_add_(alike, updates.reshape(stacked.shape).unbind(), alpha=-rate * size)
