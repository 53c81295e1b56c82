"""The head's predictions as one flat list, and their decoding into boxes.

Shapes used across this package: N images, L levels, A anchors per cell, K classes, G ground-truth
boxes in the batch, and P priors (one per level, row, column and anchor, in that order).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

OBJECTNESS = 4  # A prediction is x, y, w, h, objectness, then the classes.
FIRST_CLASS = 5


def flatten(maps: Sequence[Tensor], num_anchors: int) -> Tensor:
    """Raw maps, (N, A·(5+K), H, W) each, as (N, P, 5+K)."""
    shape = maps[0].shape[0], -1, int(maps[0].shape[1]) // num_anchors
    return torch.cat([m.permute(0, 2, 3, 1).reshape(shape) for m in maps], dim=1)


def prior_table(maps: Sequence[Tensor], anchors: Tensor, strides: Sequence[int]) -> Tensor:
    """(P, 5): each prior's column, row, stride, anchor width and anchor height."""
    tables = []
    for level, (raw, stride) in enumerate(zip(maps, strides, strict=True)):
        row, column = (torch.arange(n, device=raw.device).to(anchors) for n in raw.shape[-2:])
        sizes = anchors[level].unbind(1)
        parts = column[:, None], row[:, None, None], torch.full_like(sizes[0], stride), *sizes
        shape = *raw.shape[-2:], anchors.shape[1]
        tables.append(torch.stack([x.expand(shape) for x in parts], dim=-1).view(-1, 5))
    return torch.cat(tables)


@dataclass(frozen=True)
class Priors:
    """Where each of the P predictions sits.

    Attributes:
        anchors: (L, A, 2) width and height in pixels.
        strides: (L,).
        grids: (L, 2) columns and rows of each level.
        table: ``prior_table``.
        levels: (P,) the level of each prior.
    """

    anchors: Tensor
    strides: Tensor
    grids: Tensor
    table: Tensor
    levels: Tensor

    @classmethod
    def of(cls, maps: Sequence[Tensor], anchors: Tensor, strides: Sequence[int]) -> "Priors":
        table, sizes = prior_table(maps, anchors, strides), [raw.shape[:1:-1] for raw in maps]
        # new_tensor would wait for the network.
        steps, grids = (
            torch.tensor(x).to(table.device, non_blocking=True) for x in (strides, sizes)
        )
        levels = (table[:, 2:3] > steps).sum(1)
        return cls(anchors, steps.to(anchors), grids, table, levels)

    @property
    def counts(self) -> Tensor:
        """(L,) priors per level."""
        return self.grids.prod(1) * self.anchors.shape[1]

    def index(self, level: Tensor, cell: Tensor, anchor: Tensor) -> Tensor:
        """The flat index of each level, cell (column, row) and anchor."""
        start = (self.counts.cumsum(0) - self.counts)[level]
        position = cell[:, 1] * self.grids[level, 0] + cell[:, 0]
        return start + position * self.anchors.shape[1] + anchor


def decode(predictions: Tensor, table: Tensor) -> Tensor:
    """Boxes (..., 4) as centre and size in pixels, from predictions and their rows of the table."""
    doubled = 2 * predictions[..., :OBJECTNESS].sigmoid()
    centre = (doubled[..., :2] - 0.5 + table[..., :2]) * table[..., 2:3]
    return torch.cat([centre, doubled[..., 2:].square() * table[..., 3:]], dim=-1)
