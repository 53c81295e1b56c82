"""The geometry of YOLOR's mosaics, for an output of side S.

Tiles are laid on a canvas of side 2S, which is scaled about its centre and shifted onto the output.
The canvas is never drawn: each tile's visible part is resized straight into the output.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from mmunified.data.transforms import GREY


class Tile(NamedTuple):
    """An image (H, W, 3) with its boxes (G, 4) as corners, and their labels (G,)."""

    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


def _centred(sizes: np.ndarray, side: int) -> np.ndarray:
    return side - sizes / 2


def _four(sizes: np.ndarray, side: int) -> np.ndarray:
    """Four tiles meet at one point."""
    meeting = np.random.uniform(side / 2, 3 * side / 2, 2)
    return meeting - sizes * [[1, 1], [0, 1], [1, 0], [0, 0]]


def _nine(sizes: np.ndarray, side: int) -> np.ndarray:
    """Eight tiles ring the first like a pinwheel, so that none overlaps at any aspect ratios."""
    w, h = sizes.T
    corners = [
        (0, 0),
        (0, -h[1]),  # above
        (w[1], -h[2]),
        (w[0], 0),  # to the right
        (w[0], h[3]),
        (w[0] - w[5], h[0]),  # below
        (w[0] - w[5] - w[6], h[0]),
        (-w[7], h[0] - h[7]),  # to the left
        (-w[8], h[0] - h[7] - h[8]),
    ]
    return np.array(corners) + side - np.random.uniform(0, side, 2)


# By number of tiles: their top left corners on the canvas, from their (width, height) and S.
LAYOUTS = {1: _centred, 4: _four, 9: _nine}


def compose(tiles: Sequence[Tile], side: int, scale: float, translate: float) -> Tile:
    """A random mosaic: zoom in 1 ± ``scale``, centre at (0.5 ± ``translate``)·S."""
    sizes = np.array([tile.image.shape[1::-1] for tile in tiles])
    corners = LAYOUTS[len(tiles)](sizes, side)
    zoom = np.random.uniform(1 - scale, 1 + scale)
    shift = side * np.random.uniform(0.5 - translate, 0.5 + translate, 2) - zoom * side

    image = np.full((side, side, 3), GREY, np.uint8)
    seen = ((np.array([[0], [side]]) - shift) / zoom).clip(0, 2 * side)  # of the canvas
    shown = (seen - corners[:, None]).clip(0, sizes[:, None])  # (T, 2, 2)
    # Each tile's visible part, in whole pixels of its own and of the output. Resizing between those
    # takes half the time of an exact warp, and its boxes get the same slight stretch.
    sources = np.stack([np.floor(shown[:, 0] + 1e-6), np.ceil(shown[:, 1] - 1e-6)], axis=1)
    targets = ((sources + corners[:, None]) * zoom + shift).round()
    placed = []
    for tile, source, target in zip(tiles, sources.astype(int), targets.astype(int), strict=True):
        (low, high), (start, end) = target.clip(0, side), source
        if (high > low).all() and (end > start).all():
            size = target[1] - target[0]
            part = cv2.resize(tile.image[start[1] : end[1], start[0] : end[0]], size.tolist())
            (left, top), (right, bottom) = low - target[0], high - target[0]
            image[low[1] : high[1], low[0] : high[0]] = part[top:bottom, left:right]
            placed.append((tile.boxes.reshape(-1, 2, 2) - start) * size / (end - start) + target[0])
        else:
            placed.append(np.zeros((len(tile.boxes), 2, 2)))

    bounds = targets.repeat([len(one) for one in placed], axis=0).clip(0, side)
    boxes = np.concatenate(placed).clip(bounds[:, :1], bounds[:, 1:])
    whole = np.concatenate(placed).clip(shift, 2 * side * zoom + shift)
    sides = boxes[:, 1] - boxes[:, 0]
    kept = (
        (sides.min(1) > 2)
        & (sides.max(1) < 20 * sides.min(1))
        & (sides.prod(1) > 0.1 * (whole[:, 1] - whole[:, 0]).prod(1))
    )
    labels = np.concatenate([tile.labels for tile in tiles])
    return Tile(image, boxes[kept].reshape(-1, 4).astype(np.float32), labels[kept])


def mix_up(first: Tile, second: Tile) -> Tile:
    """Blends two mosaics with a weight from Beta(8, 8), and keeps the boxes of both."""
    weight = np.random.beta(8, 8)
    return Tile(
        cv2.addWeighted(first.image, weight, second.image, 1 - weight, 0),
        np.concatenate([first.boxes, second.boxes]),
        np.concatenate([first.labels, second.labels]),
    )
