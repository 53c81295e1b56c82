"""The CPU loops of RoI max pooling, over channels-last arrays so that channels fill the vectors.

``maps`` is (N, H, W, C). ``bins`` is (R, 4, P): the top, bottom, left and right of each bin, in
cells and half open. ``pooled`` and ``winners`` are (R, P, P, C). A winner is a cell's row-major
index. Each call does the range that it is given, and releases the GIL.
"""

from typing import Any

import numba
import numpy as np

_compile: Any = numba.njit(nogil=True, cache=True, error_model="numpy")


@_compile
def pool(
    maps: np.ndarray,
    images: np.ndarray,
    bins: np.ndarray,
    pooled: np.ndarray,
    winners: np.ndarray | None,
    first_roi: int,
    last_roi: int,
) -> None:
    width, channels = maps.shape[2:]
    # Writing only to these lets the compiler vectorise without a test for overlap in each cell.
    best, where = np.empty(channels, maps.dtype), np.empty(channels, np.int32)
    for roi in range(first_roi, last_roi):
        image = maps[images[roi]]
        for row in range(bins.shape[2]):
            top, bottom = bins[roi, 0, row], bins[roi, 1, row]
            for column in range(bins.shape[2]):
                left, right = bins[roi, 2, column], bins[roi, 3, column]
                if top >= bottom or left >= right:
                    pooled[roi, row, column] = 0
                    continue
                for c in range(channels):
                    best[c], where[c] = image[top, left, c], top * width + left
                for y in range(top, bottom):
                    for x in range(left + (y == top), right):
                        cell, index = image[y, x], np.int32(y * width + x)
                        for c in range(channels):
                            value, so_far, place = cell[c], best[c], where[c]
                            best[c] = value if value > so_far else so_far
                            if winners is not None:
                                where[c] = index if value > so_far else place
                for c in range(channels):
                    pooled[roi, row, column, c] = best[c]
                if winners is not None:
                    for c in range(channels):
                        winners[roi, row, column, c] = where[c]


@_compile
def unpool(
    gradients: np.ndarray,
    images: np.ndarray,
    bins: np.ndarray,
    winners: np.ndarray,
    sums: np.ndarray,
    first_channel: int,
    last_channel: int,
) -> None:
    """Adds each bin's gradient to its winner in ``sums``, (N, H·W, C), in torchvision's order."""
    channels = np.uint64(sums.shape[2])  # Unsigned indices need no test for wrapping round.
    for roi in range(len(images)):
        total = sums[images[roi]].reshape(-1)
        for row in range(bins.shape[2]):
            for column in range(bins.shape[2]):
                edges = bins[roi]
                if edges[0, row] < edges[1, row] and edges[2, column] < edges[3, column]:
                    cells, values = winners[roi, row, column], gradients[roi, row, column]
                    for c in range(np.uint64(first_channel), np.uint64(last_channel)):
                        total[cells[c] * channels + c] += values[c]
