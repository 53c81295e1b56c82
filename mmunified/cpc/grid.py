"""The grid of overlapping patches."""

import math

import torch
from torch import Tensor

from mmunified.errors import UserError


class PatchGrid:
    """``cells`` × ``cells`` square patches, within a square of ``span`` pixels.

    Args:
        span: The side of the crop that the grid is cut from.
        patch: The side of a patch.
        stride: By default about half a patch, chosen so that the grid fills the span.
    """

    def __init__(self, span: int, patch: int, stride: int | None = None) -> None:
        if patch < 1 or span < 2 * patch or (stride is not None and stride < 1):
            raise UserError(
                f"A grid of span={span}, patch={patch} and stride={stride} has no two patches "
                "apart: make the span at least twice the patch, and all three positive"
            )
        self.patch = patch
        self.stride = stride or max(1, (span - patch) // (int(2 * span / patch + 0.5) - 2))
        self.cells = (span - patch) // self.stride + 1
        self.span = patch + (self.cells - 1) * self.stride
        if not self.offsets:
            raise UserError(
                f"With span={span}, patch={patch} and stride={self.stride}, every patch overlaps "
                "every other: set the stride to half the patch, or widen the span"
            )

    @property
    def offsets(self) -> range:
        """The distances, in cells, at which two patches share no pixel."""
        return range(math.ceil(self.patch / self.stride), self.cells)

    def cut(self, images: Tensor, randomly: bool = False) -> Tensor:
        """(B, C, H, W) to (B·cells², C, patch, patch), row by row, from the centre or anywhere."""
        if min(images.shape[-2:]) < self.span:
            raise UserError(
                f"The grid spans {self.span} pixels and the images are {tuple(images.shape[-2:])}: "
                "lower model.grid.span, or raise the data set's size"
            )
        count, span = len(images), self.span
        top, left = (
            torch.randint(side - span + 1, (count,))
            if randomly
            else torch.full((count,), (side - span) // 2)
            for side in images.shape[-2:]
        )
        crops = images.unfold(2, span, 1).unfold(3, span, 1)[torch.arange(count), :, top, left]
        patches = crops.unfold(2, self.patch, self.stride).unfold(3, self.patch, self.stride)
        return patches.permute(0, 2, 3, 1, 4, 5).flatten(0, 2).contiguous()
