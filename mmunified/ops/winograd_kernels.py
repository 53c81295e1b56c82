"""The two transforms of Winograd's F(4×4, 3×3), with channels last so that they fill the vectors.

``maps`` is (N, H, W, C). A strip is a row of X tiles, counted through all the images. ``tiles`` is
(6, 6, S·X, C), for the S strips from ``first`` on.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch

from mmunified.ops.compiling import compiler

_compile, _compile_parallel = compiler(fastmath={"contract"}), compiler(parallel=True)
_TWO, _FOUR, _FIVE, _EIGHT = map(np.float32, (2, 4, 5, 8))  # Python's would widen the sums.


@_compile
def _spread(six: np.ndarray, out: np.ndarray, at: int) -> None:
    """Bᵀ times (6, L), into ``out[:, at]`` of (6, T, L). A strided view would not be vectorised."""
    for i in range(six.shape[1]):
        a, b, c, d, e, f = six[0, i], six[1, i], six[2, i], six[3, i], six[4, i], six[5, i]
        even, odd = e - _FOUR * c, d - _FOUR * b
        out[1, at, i], out[2, at, i] = even + odd, even - odd
        even, odd = e - c, _TWO * (d - b)
        out[3, at, i], out[4, at, i] = even + odd, even - odd
        out[0, at, i], out[5, at, i] = _FOUR * a - _FIVE * c + e, _FOUR * b - _FIVE * d + f


@_compile
def _gather(six: np.ndarray, at: int, out: np.ndarray) -> None:
    """Aᵀ times ``six[:, at]`` of (6, T, L), into (4, L)."""
    for i in range(six.shape[2]):
        a, b, c = six[0, at, i], six[1, at, i], six[2, at, i]
        d, e, f = six[3, at, i], six[4, at, i], six[5, at, i]
        out[0, i] = a + (b + c) + (d + e)
        out[1, i] = (b - c) + _TWO * (d - e)
        out[2, i] = (b + c) + _FOUR * (d + e)
        out[3, i] = (b - c) + _EIGHT * (d - e) + f


@_compile
def _spread_strip(maps: np.ndarray, tiles: np.ndarray, first: int, strip: int) -> None:
    _, height, width, channels = maps.shape
    (image, down), across = divmod(first + strip, (height + 3) // 4), (width + 3) // 4
    rows = np.zeros((6, 4 * across + 2, channels), np.float32)
    for y in range(max(4 * down - 1, 0), min(4 * down + 5, height)):
        for x in range(width):
            source, padded = maps[image, y, x], rows[y - 4 * down + 1, x + 1]
            for c in range(channels):
                padded[c] = source[c]
    halfway = np.empty_like(rows)
    _spread(rows.reshape(6, -1), halfway.reshape(6, 1, -1), np.int64(0))
    for row in range(6):
        for tile in range(across):
            _spread(halfway[row, 4 * tile : 4 * tile + 6], tiles[row], strip * across + tile)


@_compile
def _gather_strip(
    maps: np.ndarray, tiles: np.ndarray, first: int, strip: int, bias: np.ndarray
) -> None:
    _, height, width, channels = maps.shape
    (image, down), across = divmod(first + strip, (height + 3) // 4), (width + 3) // 4
    halfway = np.empty((6, 4 * across, channels), np.float32)
    for row in range(6):
        for tile in range(across):
            _gather(tiles[row], strip * across + tile, halfway[row, 4 * tile : 4 * tile + 4])
    rows = np.empty((4, 4 * across, channels), np.float32)
    _gather(halfway.reshape(6, 1, -1), np.int64(0), rows.reshape(4, -1))
    for y in range(4 * down, min(4 * down + 4, height)):
        for x in range(width):
            source, cropped = rows[y - 4 * down, x], maps[image, y, x]
            for c in range(channels):
                cropped[c] = source[c] + bias[c]


@_compile_parallel
def _spread_strips(maps: np.ndarray, tiles: np.ndarray, first: int, count: int) -> None:
    for strip in numba.prange(count):
        _spread_strip(maps, tiles, first, np.int64(strip))


@_compile_parallel
def _gather_strips(
    maps: np.ndarray, tiles: np.ndarray, first: int, count: int, bias: np.ndarray
) -> None:
    for strip in numba.prange(count):
        _gather_strip(maps, tiles, first, np.int64(strip), bias)


def _in_threads(kernel: Any, *arguments: Any) -> None:
    """Runs on PyTorch's OpenMP threads. Others would wait while those spin between operations."""
    if (threads := torch.get_num_threads()) == 1:  # as in a forked worker, which OpenMP would end
        return kernel.py_func(*arguments)
    config: Any = numba.config
    numba.set_num_threads(min(threads, config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # Starting numba's threads sets OpenMP's count.
        torch.set_num_threads(threads)
    takes_one_caller = numba.threading_layer() == "workqueue"
    (kernel.py_func if takes_one_caller else kernel)(*arguments)


spread, gather = partial(_in_threads, _spread_strips), partial(_in_threads, _gather_strips)
