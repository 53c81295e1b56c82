"""Pictures of boxes and results. Images are (H, W, 3) uint8 BGR."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from mmunified.data.dataset import class_colour
from mmunified.data.transforms import resize_long_side
from mmunified.ops import masks
from mmunified.workflows.lettering import tag
from mmunified.workflows.writing import writing_to

CELL_SIZE = 480
GAP = 4
_LONGEST_JPEG = 65_500
_SHOWN_WORDS = 3  # of an image's labels, or of an object's attributes


class Mark(NamedTuple):
    """A box to draw. With no text, it has no tag."""

    box: Sequence[float]
    text: str
    colour: tuple[int, int, int]  # RGB


def draw_boxes(
    image: np.ndarray,
    boxes: ArrayLike,
    labels: ArrayLike,
    classes: Sequence[str],
    scores: ArrayLike | None = None,
) -> np.ndarray:
    """A copy of `image` with (N, 4) x1, y1, x2, y2 boxes, each tagged with its class and score."""
    indices = np.asarray(labels, int).tolist()
    confidences = [None] * len(indices) if scores is None else np.asarray(scores, float).tolist()
    detections = [
        {"label": classes[label], "score": score, "box": box}
        for label, score, box in zip(indices, confidences, np.reshape(boxes, (-1, 4)), strict=True)
    ]
    return draw_result(image, {"detections": detections}, classes)


def draw_result(image: np.ndarray, result: dict, classes: Sequence[str]) -> np.ndarray:
    """A copy of `image` with everything in a predictor's result. Masks stretch to fit."""
    canvas = np.array(image, order="C")
    scale = result.get("tile", max(image.shape[:2])) / 640
    detections = sorted(result["detections"], key=lambda one: one["score"] or 0)  # best on top
    colours = {name: class_colour(classes.index(name)) for name in {d["label"] for d in detections}}
    for name, colour in sorted(colours.items()):
        if found := [one["mask"] for one in detections if one["label"] == name and "mask" in one]:
            pixels = masks.decode(masks.union(found)).view(np.uint8)
            inside = cv2.resize(pixels, canvas.shape[1::-1], interpolation=cv2.INTER_NEAREST) > 0
            canvas[inside] = canvas[inside] // 2 + np.array(colour[::-1], np.uint8) // 2
    marks = [Mark(one["box"], _words(one), colours[one["label"]]) for one in detections]
    draw_marks(canvas, marks, scale)
    _draw_captions(canvas, result)
    return canvas


def draw_marks(canvas: np.ndarray, marks: Sequence[Mark], scale: float = 1) -> None:
    """Draws on `canvas` itself, later marks on top. A `scale` of 1 suits 640 pixels."""
    height, width = canvas.shape[:2]
    corners = np.reshape([mark.box for mark in marks], (-1, 4)).clip(0, [width - 1, height - 1] * 2)
    placed = list(zip(marks, corners.round().astype(int).tolist(), strict=True))
    for mark, (x1, y1, x2, y2) in placed:
        cv2.rectangle(canvas, (x1, y1), (x2, y2), mark.colour[::-1], max(1, round(1.5 * scale)))
    for mark, (x1, y1, _, _) in placed:
        if mark.text:
            _stamp(canvas, tag(mark.text, mark.colour, max(10, round(13 * scale))), x1, y1)


def _stamp(canvas: np.ndarray, patch: np.ndarray, left: int, bottom: int) -> int:
    """Puts the patch as near to that corner as it fits, and returns its top."""
    patch = patch[: canvas.shape[0], : canvas.shape[1]]
    left, top = min(left, canvas.shape[1] - patch.shape[1]), max(bottom - patch.shape[0], 0)
    canvas[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
    return top


def _words(item: dict | str) -> str:
    """A detection, label, attribute or answer, as in "red cat 0.91"."""
    if not isinstance(item, dict):
        return str(item)
    attributes = [a["label"] if isinstance(a, dict) else a for a in item.get("attributes", ())]
    score = [] if item.get("score") is None else [f"{item['score']:.2f}"]
    return " ".join([*attributes[:_SHOWN_WORDS], item["label"], *score])


def _draw_captions(canvas: np.ndarray, result: dict) -> None:
    """From the foot of the picture upward: the embedding as a strip, the labels, the answer."""
    bottom, width = canvas.shape[:2]
    size = max(10, max(bottom, width) // 36)
    if result.get("embedding"):
        values = np.array([result["embedding"]], np.float32)
        shades = cv2.normalize(values, values, 0, 255, cv2.NORM_MINMAX).astype(np.uint8)
        strip = cv2.resize(shades, (width, size), interpolation=cv2.INTER_NEAREST)
        bottom = _stamp(canvas, cv2.applyColorMap(strip, cv2.COLORMAP_VIRIDIS), 0, bottom)
    lines = [", ".join(map(_words, result.get("labels", ())[:_SHOWN_WORDS]))]
    lines.append(_words(result.get("answer", "")))
    for line in filter(None, lines):
        bottom = _stamp(canvas, tag(line, (32, 32, 32), size), 0, bottom)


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
    """Save in the format of the suffix, creating folders as needed. A huge side is shrunk."""
    if max(image.shape[:2]) > _LONGEST_JPEG:
        image = resize_long_side(image, _LONGEST_JPEG)[0]
    with writing_to(Path(path)) as file:
        file.write_bytes(cv2.imencode(file.suffix, image)[1].tobytes())
