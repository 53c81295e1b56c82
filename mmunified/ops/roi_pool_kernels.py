"""The CPU loops of RoI max pooling, over channels-last arrays so that channels fill the vectors.

``maps`` is (N, H, W, C). ``bins`` is (R, 4, P): the top, bottom, left and right of each bin, in
cells and half open. ``pooled`` and ``winners`` are (R, P, P, C). A winner is a cell's row-major
index. Each call does the range that it is given, and releases the GIL.
"""

import numpy as np

from mmunified.ops.compiling import compiler

_compile = compiler(error_model="numpy")
_PATCH = 8  # cells on a side


@_compile
def by_place(images: np.ndarray, bins: np.ndarray, height: int, width: int) -> np.ndarray:
    """The flat index of every bin, patch by patch, so that its cells are still in the cache."""
    size, rows, columns = bins.shape[2], height // _PATCH + 1, width // _PATCH + 1
    patches = np.empty((len(bins), size, size), np.int64)
    for roi, row, column in np.ndindex(patches.shape):
        top, bottom = bins[roi, :2, row]
        left, right = bins[roi, 2:, column]
        y, x = (top + bottom) // (2 * _PATCH), (left + right) // (2 * _PATCH)
        patches[roi, row, column] = (images[roi] * rows + y) * columns + x
    ends = np.bincount(patches.ravel()).cumsum()  # a counting sort
    order = np.empty(patches.size, np.int64)
    for index, patch in enumerate(patches.ravel()):
        ends[patch] -= 1
        order[ends[patch]] = index
    return order


@_compile
def pool(
    maps: np.ndarray,
    images: np.ndarray,
    bins: np.ndarray,
    order: np.ndarray,
    pooled: np.ndarray,
    winners: np.ndarray | None,
    first: int,
    last: int,
) -> None:
    size, (count, height, width, channels) = bins.shape[2], maps.shape
    cells = maps.reshape(count, height * width, channels)
    best, where = np.empty(channels, maps.dtype), np.empty(channels, np.int32)
    members = np.empty(height * width + 3, np.uint32)
    for index in order[first:last]:
        roi, row, column = index // size**2, index // size % size, index % size
        image, total = images[roi], 0
        for y in range(bins[roi, 0, row], bins[roi, 1, row]):
            for x in range(bins[roi, 2, column], bins[roi, 3, column]):
                members[total] = y * width + x
                total += 1
        if not total:
            pooled[roi, row, column] = 0
            continue
        members[total : total + 3] = members[total - 1]  # A repeat never wins.
        for c in range(channels):
            best[c], where[c] = cells[image, members[0], c], members[0]
        # Four cells at a time quarter the loads and stores of the running maximum.
        for start in range(1, total, 4):
            four = members[start], members[start + 1], members[start + 2], members[start + 3]
            for c in range(channels):
                so_far, place = best[c], where[c]
                for cell in four:
                    value = cells[image, cell, c]
                    place = np.int32(cell) if value > so_far else place
                    so_far = value if value > so_far else so_far
                best[c] = so_far
                if winners is not None:
                    where[c] = place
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
