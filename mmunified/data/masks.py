"""COCO's masks. pycocotools trusts them, and a bad one crashes it or fills memory."""

from typing import Any

import numpy as np

from mmunified.data.images import MAX_PIXELS

_NUMBERS = int, float, np.integer, np.floating
_FARTHEST = 10**6  # pixels. pycocotools lists every point of a polygon's outline.


def check_mask(mask: Any, shape: tuple[int, int] | None = None) -> None:
    """Raises ValueError unless it is polygons or run lengths, of this (H, W) if that is given."""
    if not (is_polygons(mask) or _is_run_lengths(mask)):
        raise ValueError(f"the mask {mask!r:.60} is not COCO's list of polygons or run lengths")
    if shape and isinstance(mask, dict) and tuple(mask["size"]) != shape:
        raise ValueError(f"a mask's height and width are {mask['size']}, not {list(shape)}")


def is_polygons(mask: Any) -> bool:
    return isinstance(mask, list) and all(
        isinstance(polygon, list) and all(_is_coordinate(value) for value in polygon)
        for polygon in mask
    )


def _is_coordinate(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and bool(-_FARTHEST < value < _FARTHEST)


def _is_run_lengths(mask: Any) -> bool:
    if not isinstance(mask, dict):
        return False
    size, counts = np.array(mask.get("size")), mask.get("counts")
    if size.shape != (2,) or size.dtype.kind != "i" or size.min() < 1:
        return False
    pixels = int(size[0]) * int(size[1])
    if isinstance(counts, list):  # Pixels that the runs do not cover would stay uninitialised.
        runs = np.array(counts)
        return runs.dtype.kind == "i" and runs.min() >= 0 and runs.sum() == pixels <= MAX_PIXELS
    return isinstance(counts, str | bytes) and pixels <= MAX_PIXELS
