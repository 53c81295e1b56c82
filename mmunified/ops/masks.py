"""Masks as COCO's compressed run lengths: ``{"size": [height, width], "counts": text}``."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco

from mmunified.errors import UserError


def encode(mask: np.ndarray) -> dict:
    return _as_text(coco.encode(np.asfortranarray(mask, np.uint8)))


def run_lengths(mask: Any, height: int, width: int) -> dict:
    """From COCO's polygons, or from either of its run-length encodings."""
    if isinstance(mask, list):
        polygons = [polygon for polygon in mask if len(polygon) >= 6] or [[0.0] * 6]
        return union(coco.frPyObjects(polygons, height, width))
    if tuple(mask["size"]) != (height, width):
        raise UserError(
            f"A mask's height and width are {mask['size']}, and its image's {[height, width]}: "
            "make the masks from these images"
        )
    if isinstance(mask["counts"], list):
        mask = coco.frPyObjects(mask, height, width)
    return mask if isinstance(mask["counts"], str) else _as_text(mask)


def decode(mask: dict) -> np.ndarray:
    """(H, W) bool."""
    return coco.decode(mask).view(bool)


def union(masks: Sequence[dict]) -> dict:
    return _as_text(coco.merge(list(masks)))


def paste(mask: dict, window: Sequence[int], height: int, width: int) -> dict:
    """The mask stretched over a window (x1, y1, x2, y2) of an image, which is never allocated."""
    x1, y1, x2, y2 = window
    pixels = cv2.resize(coco.decode(mask) * np.uint8(255), (x2 - x1, y2 - y1)) > 127
    left, top, columns, rows = cv2.boundingRect(pixels.view(np.uint8))
    crop = pixels[top : top + rows, left : left + columns]
    column, row = np.diff(crop.T, prepend=False, append=False).nonzero()  # Runs go down columns.
    edges = (x1 + left + column) * height + y1 + top + row
    # A run that ends at the foot of a column and one that starts at the head of the next are one.
    edges, repeats = np.unique(edges, return_counts=True)
    edges = edges[(repeats == 1) & (edges < height * width)]
    runs = np.diff(edges, prepend=0, append=height * width)
    return _as_text(coco.frPyObjects({"size": [height, width], "counts": runs}, height, width))


def _as_text(mask: dict) -> dict:
    return {"size": [int(side) for side in mask["size"]], "counts": mask["counts"].decode()}
