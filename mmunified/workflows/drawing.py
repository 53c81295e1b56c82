"""Pictures of boxes. Images are (H, W, 3) uint8 BGR, and inputs are never modified."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from mmunified.data.dataset import class_colour
from mmunified.data.transforms import resize_long_side
from mmunified.errors import UserError

CELL_SIZE = 480
GAP = 4


def draw_boxes(
    image: np.ndarray,
    boxes: ArrayLike,
    labels: ArrayLike,
    classes: Sequence[str],
    scores: ArrayLike | None = None,
) -> np.ndarray:
    """A copy of `image` with (N, 4) x1, y1, x2, y2 boxes, each tagged with its class and score."""
    height, width = image.shape[:2]
    canvas = np.array(image, order="C")
    corners = np.asarray(boxes, float).reshape(-1, 4).clip(0, [width - 1, height - 1] * 2)
    corners = corners.round().astype(int).tolist()
    indices = np.asarray(labels, int).tolist()
    texts = [classes[label] for label in indices]
    order = list(range(len(texts)))
    if scores is not None:
        confidences = np.asarray(scores, float).tolist()
        texts = [f"{text} {score:.2f}" for text, score in zip(texts, confidences, strict=True)]
        order.sort(key=confidences.__getitem__)  # The most confident end up on top.

    scale = max(height, width) / 640
    for index in order:
        x1, y1, x2, y2 = corners[index]
        colour = class_colour(indices[index])[::-1]
        cv2.rectangle(canvas, (x1, y1), (x2, y2), colour, max(1, round(1.5 * scale)))
    for index in order:
        tag = _tag(texts[index], indices[index], max(10, round(13 * scale)))[:height, :width]
        left = min(corners[index][0], width - tag.shape[1])
        top = max(corners[index][1] - tag.shape[0], 0)
        canvas[top : top + tag.shape[0], left : left + tag.shape[1]] = tag
    return canvas


def contact_sheet(images: Sequence[np.ndarray], columns: int = 4) -> np.ndarray:
    """One or more images in a grid, each scaled to fit its cell."""
    tiles = [fit_to_cell(image) for image in images]
    rows = [tiles[start : start + columns] for start in range(0, len(tiles), columns)]
    heights = [max(tile.shape[0] for tile in row) + GAP for row in rows]
    cell_width = max(tile.shape[1] for tile in tiles) + GAP
    sheet = np.full((sum(heights) + GAP, len(rows[0]) * cell_width + GAP, 3), 32, np.uint8)
    for row_index, row in enumerate(rows):
        for column, tile in enumerate(row):
            top = GAP + sum(heights[:row_index]) + (heights[row_index] - GAP - tile.shape[0]) // 2
            left = GAP + column * cell_width + (cell_width - GAP - tile.shape[1]) // 2
            sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return sheet


def fit_to_cell(image: np.ndarray) -> np.ndarray:
    """The image at its size in a contact sheet. Tags drawn after this stay sharp."""
    return resize_long_side(image, CELL_SIZE)[0]


def write_image(path: Path | str, image: np.ndarray) -> None:
    """Save in the format of the suffix, creating folders as needed."""
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another folder.") from error


@lru_cache(maxsize=16)
def _font(size: int) -> ImageFont.FreeTypeFont:
    # OpenCV 4's fonts have only ASCII.
    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", size)


@lru_cache(maxsize=1024)
def _tag(text: str, label: int, size: int) -> np.ndarray:
    font, colour = _font(size), class_colour(label)
    tag = Image.new("RGB", (round(font.getlength(text)) + 4, sum(font.getmetrics())), colour)
    is_dark = 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] < 128
    ImageDraw.Draw(tag).text((2, 0), text, "white" if is_dark else "black", font)
    return np.asarray(tag)[..., ::-1]
