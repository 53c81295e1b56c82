"""Detection in an image that is too large to shrink.

The image is covered by overlapping windows of one tile, then of twice that, and so on up to the
whole image, so an object of any size lies whole in some window. Boxes and windows are x1, y1, x2,
y2 in the image's pixels.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from mmunified.errors import UserError
from mmunified.ops import masks

MIN_TILE = 32
MAX_TILES = 20_000
_OVERLAP = 0.25  # of a window
_MARGIN = 0.02  # of a window: a box that ends this near a seam may go on beyond it
_SAME_OBJECT = 0.5  # IoU, within what both windows show


@dataclass
class _View:
    """A window, and the detections that it is responsible for."""

    window: np.ndarray  # (4,)
    detections: list[dict]
    boxes: np.ndarray  # (D, 4)
    labels: np.ndarray  # (D,)
    cut: np.ndarray  # (D,): whether a seam ends the box


def predict_tiled(
    image: np.ndarray,
    tile: int,
    input_side: int,
    predict: Callable[[Iterable[np.ndarray]], Iterable[dict]],
) -> dict:
    """``predict``'s result for the whole image, with the detections of all windows merged.

    Args:
        input_side: The side at which the network sees a window.
    """
    height, width = image.shape[:2]
    windows = plan_windows(height, width, tile)
    crops = (_crop(image, window, max(tile, input_side)) for _, window in windows)
    views = []
    for (side, window), result in zip(windows, predict(crops), strict=True):
        zoom = (window[2:] - window[:2]) / _crop_size(window, max(tile, input_side))
        boxes = np.reshape([one["box"] for one in result["detections"]], (-1, 4))
        boxes = boxes * np.tile(zoom, 2) + np.tile(window[:2], 2)
        kept, cut = _responsibility(boxes, window, side, tile, (width, height))
        detections = [{**result["detections"][i], "box": boxes[i].tolist()} for i in kept]
        for one in detections:
            if "mask" in one:
                one["mask"] = masks.paste(one["mask"], window.tolist(), height, width)
        labels = np.array([one["label"] for one in detections], str)
        views.append(_View(window, detections, boxes[kept], labels, cut[kept]))
    return {**result, "detections": _merge(views), "tile": tile}


def plan_windows(height: int, width: int, tile: int) -> list[tuple[int, np.ndarray]]:
    """Each window with its level's side, the finest first. The last is the whole image."""
    if tile < MIN_TILE:
        raise UserError(f"A tile is at least {MIN_TILE} pixels, not {tile}. Use 0 for no tiles")
    if len(_starts(height, tile)) * len(_starts(width, tile)) > MAX_TILES:
        raise UserError(
            f"A {width}x{height} image is over {MAX_TILES:,} tiles of {tile}: use larger tiles"
        )
    sides = [tile]
    while sides[-1] < max(height, width):
        sides.append(2 * sides[-1])
    return [
        (side, np.array([x, y, min(x + side, width), min(y + side, height)]))
        for side in sides
        for y in _starts(height, side)
        for x in _starts(width, side)
    ]


def _starts(length: int, side: int) -> list[int]:
    spare = max(0, length - side)
    steps = math.ceil(spare / (side * (1 - _OVERLAP)))
    return np.linspace(0, spare, steps + 1).round().astype(int).tolist()


def _crop_size(window: np.ndarray, longest: int) -> np.ndarray:
    size = window[2:] - window[:2]
    return np.rint(size * min(1, longest / size.max())).astype(int).clip(min=1)


def _crop(image: np.ndarray, window: np.ndarray, longest: int) -> np.ndarray:
    """Large windows are shrunk here, or a model would return each mask at their full size."""
    x1, y1, x2, y2 = window
    size = _crop_size(window, longest).tolist()
    return cv2.resize(image[y1:y2, x1:x2], size, interpolation=cv2.INTER_AREA)


def _responsibility(
    boxes: np.ndarray, window: np.ndarray, side: int, tile: int, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the boxes that no other window sees better, and which of all are cut."""
    is_seam = window != [0, 0, *size]
    at_seam = is_seam & (np.abs(boxes - window) < _MARGIN * side)  # (D, 4)
    extents = boxes[:, 2:] - boxes[:, :2]
    surely_whole = (_OVERLAP - 2 * _MARGIN) * side  # Some window of this level holds such a box.
    kept = ~(at_seam & (np.tile(extents, 2) < surely_whole)).any(1)
    if side > tile:  # The level before has the small objects, and sees them more sharply.
        kept &= extents.max(1) > surely_whole / 2
    return kept.nonzero()[0], at_seam.any(1)


def _merge(views: list[_View]) -> list[dict]:
    """One detection for each object, the most confident first."""
    detections = [one for view in views for one in view.detections]
    cut = np.concatenate([view.cut for view in views])
    scores = np.array([one["score"] for one in detections])
    twins = _twins(views)
    taken = np.zeros(len(detections), bool)
    merged = []
    for seed in np.argsort(-scores, kind="stable").tolist():
        if taken[seed]:
            continue
        taken[seed] = True
        group = [seed]
        for member in group:  # It grows: an object goes on wherever a seam cuts it.
            if member == seed or cut[member]:
                new = [other for other in twins[member] if not taken[other]]
                taken[new] = True
                group += new
        # A faint whole box does not outweigh confident pieces.
        credible = [i for i in group if scores[i] >= scores[seed] / 2]
        if whole := [i for i in credible if not cut[i]]:
            parts = [max(whole, key=scores.__getitem__)]
            for other in twins[parts[0]]:
                taken[other] = True
        else:
            parts = credible
        merged.append(detections[seed] | _joined([detections[i] for i in parts]))
    return merged


def _twins(views: list[_View]) -> list[list[int]]:
    """For each detection, those of other windows that show the same object."""
    firsts = np.cumsum([0] + [len(view.boxes) for view in views]).tolist()
    windows = np.stack([view.window for view in views])
    twins: list[list[int]] = [[] for _ in range(firsts[-1])]
    for a, view in enumerate(views):
        shared = _intersection(view.window, windows[:a])
        for b in (_area(shared) > 0).nonzero()[0]:
            ours, theirs = (_intersection(one.boxes, shared[b]) for one in (view, views[b]))
            rows, columns = ((_area(boxes) > 0).nonzero()[0] for boxes in (ours, theirs))
            ours, theirs = ours[rows, None], theirs[columns]
            common = _area(_intersection(ours, theirs))
            same = common > _SAME_OBJECT * (_area(ours) + _area(theirs) - common)
            same &= view.labels[rows, None] == views[b].labels[columns]
            for row, column in np.argwhere(same):
                i, j = firsts[a] + int(rows[row]), firsts[b] + int(columns[column])
                twins[i].append(j)
                twins[j].append(i)
    return twins


def _joined(parts: list[dict]) -> dict:
    boxes = np.array([one["box"] for one in parts])
    joined: dict = {"box": [*boxes[:, :2].min(0).tolist(), *boxes[:, 2:].max(0).tolist()]}
    if "mask" in parts[0]:
        joined["mask"] = masks.union([one["mask"] for one in parts])
    return joined


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    low, high = np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])
    return np.concatenate([low, high], axis=-1)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1)
