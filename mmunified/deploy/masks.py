"""Masks as COCO's compressed run lengths: ``{"size": [height, width], "counts": text}``."""

from collections.abc import Sequence

import cv2
import numpy as np
from pycocotools import mask as coco


def encode(mask: np.ndarray) -> dict:
    return _as_text(coco.encode(np.asfortranarray(mask, np.uint8)))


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
