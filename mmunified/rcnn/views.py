"""The ways in which one image is looked at when testing.

A scorer takes R proposals, and returns probabilities, (R, K+1), and boxes, (R, K or 1, 4). All
boxes are x1, y1, x2, y2 in the pixels of the image as the detector got it.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

Scorer = Callable[[Tensor], tuple[Tensor, Tensor]]
Look = Callable[[Tensor], Scorer]  # from an image, (1, 3, H, W)

_CANONICAL_AREA = 224**2
_GOLDEN = 0.618034


def averaged(scorers: Sequence[Scorer]) -> Scorer:
    def score(proposals: Tensor) -> tuple[Tensor, Tensor]:
        scores, boxes = zip(*(scorer(proposals) for scorer in scorers), strict=True)
        return torch.stack(scores).mean(0), torch.stack(torch.broadcast_tensors(*boxes)).mean(0)

    return score if len(scorers) > 1 else scorers[0]


def mirrored(look: Look, image: Tensor) -> Scorer:
    scorer = look(image.flip(-1))

    def mirror(boxes: Tensor) -> Tensor:
        x1, y1, x2, y2 = boxes.unbind(-1)
        return torch.stack([image.shape[-1] - x2, y1, image.shape[-1] - x1, y2], dim=-1)

    def score(proposals: Tensor) -> tuple[Tensor, Tensor]:
        scores, boxes = scorer(mirror(proposals))
        return scores, mirror(boxes)

    return score


def pyramid(look: Look, image: Tensor, short_sides: Sequence[int], max_long_side: int) -> Scorer:
    """Each proposal is scored at the one scale that brings its area closest to 224²."""
    height, width = image.shape[-2:]
    factors = [
        min(side / min(height, width), max_long_side / max(height, width)) for side in short_sides
    ]

    @cache  # A level that no proposal needs is never computed.
    def level(index: int) -> tuple[Scorer, Tensor]:
        size = round(height * factors[index]), round(width * factors[index])
        zoom = image.new_tensor([size[1] / width, size[0] / height] * 2)
        return look(F.interpolate(image, size, mode="bilinear")), zoom

    def score(proposals: Tensor) -> tuple[Tensor, Tensor]:
        areas = (proposals[:, 2:] - proposals[:, :2]).prod(1, keepdim=True)
        chosen = (areas * proposals.new_tensor(factors) ** 2 - _CANONICAL_AREA).abs().argmin(1)
        scores, boxes = [], []
        for index in chosen.unique().tolist() or [0]:
            scorer, zoom = level(index)
            own_scores, own_boxes = scorer(proposals[chosen == index] * zoom)
            scores.append(own_scores)
            boxes.append(own_boxes / zoom)
        places = chosen.argsort(stable=True).argsort()
        return torch.cat(scores)[places], torch.cat(boxes)[places]

    return score


def fractional(scorer: Scorer, passes: int, bins: int) -> Scorer:
    """Fractional max pooling: the mean score over pooling grids moved by under half a bin."""

    def score(proposals: Tensor) -> tuple[Tensor, Tensor]:
        scores, boxes = scorer(proposals)
        bin_size = (proposals[:, 2:] - proposals[:, :2]) / bins
        for turn in range(1, passes):
            # A lattice that fills the square evenly, and is the same on every run.
            shares = [(turn / passes + 0.5) % 1 - 0.5, (turn * _GOLDEN + 0.5) % 1 - 0.5]
            shift = bin_size * proposals.new_tensor(shares)
            scores = scores + scorer(proposals + shift.repeat(1, 2))[0]
        return scores / passes, boxes

    return score
