"""A task's queries."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from mmunified.unit.transformer import Memory, Queries

_SPREAD = 1.5  # of a head's attention, in cells


class LearnedQueries(nn.Module):
    """As published: each query is a learned position, and the state starts at zero.

    With ``from_text`` it starts at the memory of ``[CLS]``, which attention is slow to find among
    an image's tokens.
    """

    weight_decay = False  # MuonAdamW then gives the table to AdamW.

    def __init__(self, count: int, width: int, from_text: bool = False) -> None:
        super().__init__()
        self.from_text = from_text
        self.weight = nn.Parameter(torch.randn(count, width))

    def forward(self, memories: Sequence[Memory]) -> Queries:
        first = memories[-1].tokens[:, :1]  # (N, 1, D). Only images are shared, and text is last.
        start = first if self.from_text else torch.zeros_like(first)
        return Queries(start.expand(-1, len(self.weight), -1), self.weight[None])


class CellQueries(nn.Module):
    """One query for each cell of the image, which starts from that cell's memory.

    Each attention head prefers the cells around a point one cell away, in a direction of its own.
    Learned queries take hundreds of epochs to find such a division of the image.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        angles = torch.arange(heads) * 2 * math.pi / heads
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
        self.register_buffer("directions", directions, persistent=False)

    def forward(self, memories: Sequence[Memory]) -> Queries:
        (image,) = memories
        assert image.cells is not None
        centres = image.cells.centres
        aims = centres + self.get_buffer("directions")[:, None]  # (H, S, 2)
        across, down = (aims[:, :, None, axis] - centres[:, axis] for axis in (0, 1))
        # The floor keeps the softmax clear of denormal numbers, which are slow on CPUs.
        bias = ((across.square() + down.square()) / (-2 * _SPREAD**2)).clamp(min=-20)[None]
        if image.valid is not None:
            bias = bias.masked_fill(~image.valid[:, None, None], -math.inf)
        return Queries(image.tokens, image.position + self.weight, bias)
