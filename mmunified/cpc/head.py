"""The context networks, the predictions and InfoNCE.

B images have a G×G grid of latents of width D. Each of V directions makes, for each of K offsets
k, (G − k)·G predictions of width E; Q is their number over all offsets.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.dist import all_gather, all_reduce, get_dist_info
from torch import Tensor, nn

from mmunified.errors import UserError, check_choice

# Each turns a (B, D, G, G) grid so that its direction of prediction points down.
TURNS: dict[str, Callable[[Tensor], Tensor]] = {
    "down": lambda grid: grid,
    "up": lambda grid: grid.flip(2),
    "right": lambda grid: grid.transpose(2, 3),
    "left": lambda grid: grid.transpose(2, 3).flip(2),
}


class ContextNetwork(nn.Module):
    """The paper's PixelCNN. Its padding alone keeps each row from seeing the rows below."""

    def __init__(self, width: int, inner: int, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, inner, 1),
                nn.ReLU(),
                nn.Conv2d(inner, inner, (1, 3), padding=(0, 1)),
                nn.ZeroPad2d((0, 0, 1, 0)),
                nn.Conv2d(inner, inner, (2, 1)),
                nn.ReLU(),
                nn.Conv2d(inner, width, 1),
            )
            for _ in range(blocks)
        )

    def forward(self, latents: Tensor) -> Tensor:
        for block in self.blocks:
            latents = latents + block(latents)
        return latents.relu()


class _Direction(nn.Module):
    """Predicts downwards."""

    def __init__(
        self, width: int, inner: int, blocks: int, target_width: int, offsets: Sequence[int]
    ) -> None:
        super().__init__()
        self.offsets = offsets
        self.context = ContextNetwork(width, inner, blocks)
        self.target = nn.Linear(width, target_width)
        self.predictors = nn.ModuleList(nn.Linear(width, target_width) for _ in offsets)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """(B, Q, E) predictions, and (B, G², E) targets."""
        cells = latents.shape[2]
        # The last rows have nothing to predict, and no other row sees them.
        context = self.context(latents[:, :, : cells - min(self.offsets)]).flatten(2).mT
        predictions = [
            predictor(context[:, : (cells - offset) * cells])
            for offset, predictor in zip(self.offsets, self.predictors, strict=True)
        ]
        return torch.cat(predictions, dim=1), self.target(latents.flatten(2).mT)


class _Gather(torch.autograd.Function):
    """All ranks' images along axis 1. PyTorch's own, under gloo, scrambles a strided gradient."""

    @staticmethod
    def forward(context: Any, targets: Tensor) -> Tensor:
        return torch.cat(all_gather(targets.contiguous()), dim=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        rank, ranks = get_dist_info()
        total = gradient.clone(memory_format=torch.contiguous_format)
        all_reduce(total)
        return total.chunk(ranks, dim=1)[rank]


class CPCHead(nn.Module):
    """Predicts latents from the latents before them, in each direction.

    Args:
        width, cells: D and G.
        offsets: The distances that have no overlap, of which the first ``num_offsets`` are used.
        directions: Each has its own context network and projections.
        context_width, context_blocks: Of the context networks.
        target_width: E.
        scale: Multiplies the predictions.
        gather: The patches of the other ranks are negatives too. All ranks need one batch size.
    """

    positives: Tensor
    weights: Tensor

    def __init__(
        self,
        width: int,
        cells: int,
        offsets: Sequence[int],
        num_offsets: int = 1,
        directions: Sequence[str] | str = tuple(TURNS),
        context_width: int = 256,
        context_blocks: int = 5,
        target_width: int = 64,
        scale: float = 0.1,
        gather: bool = False,
    ) -> None:
        super().__init__()
        names = [directions] if isinstance(directions, str) else directions
        for name in names:
            check_choice("head.directions", name, TURNS)
        if not names or num_offsets < 1:
            raise UserError("head.directions and head.num_offsets must each ask for at least one")
        self.offsets, self.scale, self.gather = list(offsets[:num_offsets]), scale, gather
        settings = width, context_width, context_blocks, target_width, self.offsets
        self.directions = nn.ModuleDict({name: _Direction(*settings) for name in names})
        # For each of the Q predictions: its target's cell, and its share of its offset's mean.
        positives = [torch.arange(offset * cells, cells * cells) for offset in self.offsets]
        weights = [torch.full((len(some),), 1 / len(some)) for some in positives]
        self.register_buffer("positives", torch.cat(positives), persistent=False)
        self.register_buffer("weights", torch.cat(weights), persistent=False)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """(B, D, G, G) to (V, B, Q, E) predictions and (V, B, G², E) targets, in float32."""
        pairs = [module(TURNS[name](latents)) for name, module in self.directions.items()]
        predictions, targets = (torch.stack(part).float() for part in zip(*pairs, strict=True))
        return self.scale * predictions, targets

    def loss(self, latents: Tensor) -> dict[str, Tensor]:
        predictions, targets = self(latents)
        rank, ranks = get_dist_info() if self.gather else (0, 1)
        if ranks > 1:
            targets = _Gather.apply(targets)
        losses, hits = info_nce(predictions, targets, self.positives, rank * len(latents))
        return {
            "loss_infonce": (losses.mean(1) * self.weights).sum(),
            "infonce_accuracy": hits.float().mean(),
        }


def info_nce(
    predictions: Tensor, targets: Tensor, positives: Tensor, first_image: int = 0
) -> tuple[Tensor, Tensor]:
    """Each prediction's loss against all targets of its direction, and whether it picks its own.

    Args:
        predictions, targets: (V, B, Q, E) and (V, B′, G², E).
        positives: (Q,), the cell of each prediction's target.
        first_image: Where the B images start among the B′.

    Returns:
        Two of (V, B, Q).
    """
    images = first_image + torch.arange(predictions.shape[1], device=positives.device)
    labels = (images[:, None] * targets.shape[2] + positives).flatten().repeat(len(predictions))
    with torch.autocast(predictions.device.type, enabled=False):
        scores = predictions.flatten(1, 2).float() @ targets.flatten(1, 2).float().mT
        scores = scores.flatten(0, 1)
        losses = F.cross_entropy(scores, labels, reduction="none")
    hits = scores.detach().argmax(1) == labels
    return losses.view(predictions.shape[:3]), hits.view(predictions.shape[:3])


def spread(features: Tensor) -> Tensor:
    """The collapse measure of (N, D) features: 0 if all are alike, and at most 1.

    It is the mean standard deviation of the L2-normalised features, in units of 1/√D.
    """
    unit = F.normalize(features.detach().float(), dim=1)
    return unit.std(0, correction=0).mean() * features.shape[1] ** 0.5
