"""DETR's post-norm transformer, on PyTorch's fused attention.

Shapes: N samples, S tokens, Q queries, D channels, H heads, L layers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmunified.errors import UserError


class Cells(NamedTuple):
    """Where an image's tokens lie, as x and y in units of the backbone's stride."""

    centres: Tensor  # (S, 2)
    extent: Tensor  # (N or 1, 1, 2): the size of each image without its padding


class Memory(NamedTuple):
    """What an encoder gives the decoder."""

    tokens: Tensor  # (N, S, D)
    position: Tensor  # (N or 1, S, D)
    valid: Tensor | None = None  # (N, S), False for padding
    cells: Cells | None = None
    rows: Tensor | None = None  # If samples share images: the row of ``tokens`` for each sample.


class Queries(NamedTuple):
    """What a task asks the decoder."""

    state: Tensor  # (N, Q, D)
    position: Tensor  # (N or 1, Q, D)
    bias: Tensor | None = None  # (N or 1, H, Q, Q) for both attentions, if queries are cells


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        if width % heads:
            raise UserError(f"A width of {width} cannot be split among {heads} heads: change one")
        self.heads, self.dropout = heads, dropout
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        for layer in (self.query, self.key, self.value):
            nn.init.xavier_uniform_(layer.weight, gain=0.5**0.5)  # as for the three stacked
        for layer in (self.query, self.key, self.value, self.out):
            nn.init.zeros_(layer.bias)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        return self.attend(queries, self.key(keys), self.value(values), mask)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """The same, for keys and values that are already projected."""
        head_width = self.out.in_features // self.heads
        q, k, v = (
            x.reshape(x.shape[0], -1, self.heads, head_width).transpose(1, 2)
            for x in (self.query(queries), keys, values)
        )
        if mask is not None and mask.is_floating_point():
            mask = mask.to(q.dtype)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, self.dropout * self.training)
        return self.out(mixed.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.attention, self.attention_norm = Attention(width, heads, dropout), nn.LayerNorm(width)
        self.expand, self.reduce = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.output_norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)

    def forward(self, x: Tensor, position: Tensor, mask: Tensor | None) -> Tensor:
        return self.feed_forward(self.attend_to_self(x, position, mask))

    def attend_to_self(self, x: Tensor, position: Tensor, mask: Tensor | None) -> Tensor:
        placed = x + position
        return self.attention_norm(x + self.dropout(self.attention(placed, placed, x, mask)))

    def feed_forward(self, x: Tensor) -> Tensor:
        hidden = self.dropout(F.relu(self.expand(x)))
        return self.output_norm(x + self.dropout(self.reduce(hidden)))


class DecoderLayer(EncoderLayer):
    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__(width, heads, hidden, dropout)
        self.cross, self.cross_norm = Attention(width, heads, dropout), nn.LayerNorm(width)

    def forward(  # type: ignore[override]
        self, x: Tensor, queries: Queries, memories: Sequence[Memory], mask: Tensor | None
    ) -> Tensor:
        x = self.attend_to_self(x, queries.position, queries.bias)
        # Projecting first does so once for an image that several samples share.
        keys = _joined([self.cross.key(m.tokens + m.position) for m in memories], memories)
        values = _joined([self.cross.value(m.tokens) for m in memories], memories)
        found = self.cross.attend(x + queries.position, keys, values, mask)
        return self.feed_forward(self.cross_norm(x + self.dropout(found)))


class Decoder(nn.Module):
    def __init__(
        self,
        width: int = 768,
        layers: int = 6,
        heads: int = 8,
        hidden: int = 2048,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.layers = nn.ModuleList(
            DecoderLayer(width, heads, hidden, dropout) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, queries: Queries, memories: Sequence[Memory], every_layer: bool) -> Tensor:
        """(L, N, Q, D), or (1, N, Q, D) for the last layer alone."""
        mask = queries.bias
        if mask is None and any(memory.valid is not None for memory in memories):
            valid = [
                torch.ones_like(m.tokens[..., 0], dtype=torch.bool) if m.valid is None else m.valid
                for m in memories
            ]
            mask = _joined(valid, memories)[:, None, None]
        states = [queries.state]
        for layer in self.layers:
            states.append(layer(states[-1], queries, memories, mask))
        return self.norm(torch.stack(states[1:] if every_layer else states[-1:]))


def _joined(parts: Sequence[Tensor], memories: Sequence[Memory]) -> Tensor:
    """A tensor of each memory, as one sequence for each sample."""
    parts = [x if m.rows is None else x[m.rows] for x, m in zip(parts, memories, strict=True)]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def xavier(module: nn.Module) -> None:
    """Xavier-uniform matrices. Attention's input projections already are."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear) and not name.endswith(("query", "key", "value")):
            nn.init.xavier_uniform_(layer.weight)
