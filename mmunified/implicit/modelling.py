"""The ways to model an implicit representation g: learned, and independent of the input.

Each takes no input and returns g, (C,), which starts as N(centre, std²). With ``std=0`` it starts
at ``centre`` and still receives gradients. ``output_axes`` names the parameters that have an axis
along the C values.
"""

import torch
from torch import Tensor, nn

PRIOR_STD = 0.02


class Vector(nn.Module):
    """g = z."""

    output_axes = {"prior": 0}

    def __init__(self, channels: int, centre: float, std: float) -> None:
        super().__init__()
        self.prior = nn.Parameter(centre + std * torch.randn(channels))

    def forward(self) -> Tensor:
        return self.prior


class _Dense(nn.Module):
    """W z + b. Not an ``nn.Linear``, which the ``init_weights`` of a stock part may overwrite."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        start = nn.Linear(inputs, outputs)
        self.weight, self.bias = start.weight, start.bias

    def forward(self, z: Tensor) -> Tensor:
        return self.weight @ z + self.bias


class Network(nn.Module):
    """g = W z + b, or ``depth`` such layers with SiLU between them. z has 2C values by default."""

    def __init__(
        self, channels: int, centre: float, std: float, depth: int = 1, size: int | None = None
    ) -> None:
        super().__init__()
        size = size or 2 * channels
        self.prior = nn.Parameter(PRIOR_STD * torch.randn(size))
        hidden = [layer for _ in range(depth - 1) for layer in (_Dense(size, size), nn.SiLU())]
        output = _Dense(size, channels)
        self.layers = nn.Sequential(*hidden, output)
        self.output_axes = {f"layers.{len(hidden)}.{name}": 0 for name in ("weight", "bias")}
        with torch.no_grad():
            output.bias.add_(centre + std * torch.randn(channels) - self())

    def forward(self) -> Tensor:
        return self.layers(self.prior)


class Factorisation(nn.Module):
    """g = Zᵀc + b, for ``size`` basis vectors Z (2C by default), coefficients c and a scalar b."""

    output_axes = {"basis": 1}

    def __init__(self, channels: int, centre: float, std: float, size: int | None = None) -> None:
        super().__init__()
        size = size or 2 * channels
        self.basis = nn.Parameter(std * torch.randn(size, channels))
        self.coefficients = nn.Parameter(torch.randn(size))
        self.bias = nn.Parameter(torch.tensor([centre]))
        with torch.no_grad():
            self.coefficients.div_(self.coefficients.norm())  # so that Zᵀc has the spread of Z

    def factors(self) -> tuple[Tensor, Tensor]:
        """Z, (size, C), and c, (size,), with their constraints applied."""
        return self.basis, self.coefficients

    def forward(self) -> Tensor:
        basis, coefficients = self.factors()
        return coefficients @ basis + self.bias


class SparseFactorisation(Factorisation):
    """Only the largest ``density`` share of the coefficients is non-zero."""

    def __init__(
        self,
        channels: int,
        centre: float,
        std: float,
        size: int | None = None,
        density: float = 0.125,
    ) -> None:
        super().__init__(channels, centre, std, size)
        self.active = max(1, round(density * len(self.coefficients)))
        with torch.no_grad():
            self.coefficients.div_(self.factors()[1].norm())

    def factors(self) -> tuple[Tensor, Tensor]:
        dense = self.coefficients
        dropped = dense.detach().index_fill(0, dense.abs().topk(self.active).indices, 0)
        # Dropped coefficients keep their gradient, so that they can become active.
        return self.basis, dense - dropped


class NonNegativeFactorisation(Factorisation):
    """Z and c are non-negative; the scalar b lets g take either sign."""

    def __init__(self, channels: int, centre: float, std: float, size: int | None = None) -> None:
        super().__init__(channels, centre, std, size)
        with torch.no_grad():
            self.basis.add_(3 * max(std, PRIOR_STD))  # away from |x|'s kink, which has no gradient
            self.bias.add_(centre - self().mean())

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.basis.abs(), self.coefficients.abs()


MODELLINGS: dict[str, type[nn.Module]] = {
    "vector": Vector,
    "network": Network,
    "factorisation": Factorisation,
    "sparse": SparseFactorisation,
    "non_negative": NonNegativeFactorisation,
}
