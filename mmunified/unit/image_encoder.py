"""From a backbone's last map to the decoder's memory."""

import torch
import torch.nn.functional as F
from mmdet.models import SinePositionalEncoding
from torch import Tensor, nn

from mmunified.unit.transformer import Cells, EncoderLayer, Memory, xavier


class ImageEncoder(nn.Module):
    """DETR's encoder, with a task vector in front of the tokens and a skip around the layers.

    Args:
        in_channels, stride: Of the backbone's map.
        out_width: The decoder's width. Tokens and positions are projected to it if it is another.
        skip: Adds the layers' input to their output. DETR does not.
    """

    def __init__(
        self,
        in_channels: int,
        stride: int,
        out_width: int,
        width: int = 256,
        layers: int = 6,
        heads: int = 8,
        hidden: int = 2048,
        dropout: float = 0.1,
        skip: bool = True,
    ) -> None:
        super().__init__()
        self.width, self.stride, self.skip = width, stride, skip
        self.projection = nn.Conv2d(in_channels, width, 1)
        self.sines = SinePositionalEncoding(width // 2, normalize=True)
        self.layers = nn.ModuleList(
            EncoderLayer(width, heads, hidden, dropout) for _ in range(layers)
        )
        self.token_bridge, self.position_bridge = (
            nn.Identity() if width == out_width else nn.Linear(width, out_width) for _ in range(2)
        )
        xavier(self)

    def forward(
        self, features: Tensor, pixels: Tensor, padded: bool, task_vector: Tensor | None
    ) -> Memory:
        """``pixels``, (N or 1, height, width), is 1 on the image and 0 on any padding."""
        inside = F.interpolate(pixels[:, None], features.shape[-2:])[:, 0] > 0  # (N or 1, h, w)
        position = self.sines(~inside).flatten(2).transpose(1, 2)
        # float(): under autocast, the sums between layers keep full precision.
        tokens = self.projection(features).flatten(2).transpose(1, 2).float()
        valid = inside.flatten(1) if padded else None
        encoded = self._encode(tokens, position, valid, task_vector)
        encoded = self.token_bridge(tokens + encoded if self.skip else encoded).float()

        ones = torch.ones_like(inside[0], dtype=torch.float32)
        centres = torch.stack([ones.cumsum(1), ones.cumsum(0)], dim=-1).flatten(0, 1) - 0.5
        sizes = torch.stack([pixels[:, 0].sum(1), pixels[:, :, 0].sum(1)], dim=-1)
        cells = Cells(centres, sizes[:, None] / self.stride)
        return Memory(encoded, self.position_bridge(position).float(), valid, cells)

    def _encode(
        self, x: Tensor, position: Tensor, valid: Tensor | None, task_vector: Tensor | None
    ) -> Tensor:
        if task_vector is not None:
            x, position = with_first(task_vector, x), F.pad(position, (0, 0, 1, 0))
            valid = None if valid is None else F.pad(valid, (1, 0), value=True)
        mask = None if valid is None else valid[:, None, None]
        for layer in self.layers:
            x = layer(x, position, mask)
        return x if task_vector is None else x[:, 1:]


def with_first(vector: Tensor, tokens: Tensor) -> Tensor:
    """(N, S, D) with a vector, (D,), in front of each sequence."""
    return torch.cat([vector.expand_as(tokens[:, :1]), tokens], dim=1)
