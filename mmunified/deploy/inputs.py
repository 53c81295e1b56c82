"""The forms in which Python callers hand over an image."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from mmunified.data.images import from_pillow, read_image, to_eight_bit
from mmunified.errors import UserError

ImageLike = str | os.PathLike | np.ndarray | Image.Image
BATCH_PIXELS = 100_000_000


def as_bgr(image: ImageLike) -> np.ndarray:
    """(H, W, 3) uint8 BGR from a path, a PIL image, or a grey, BGR or BGRA array."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, Image.Image):
        return from_pillow(image)
    if not isinstance(image, np.ndarray):  # Each channel of a tensor would pass for an image.
        raise UserError(
            f"An image is a path, a PIL image or a NumPy array, not {type(image).__name__}"
        )
    pixels = np.atleast_3d(image)
    if np.ndim(image) not in (2, 3) or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UserError(
            f"An image array is (H, W) or (H, W, 3) in BGR order, not {np.shape(image)}"
        )
    colours = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]
    return to_eight_bit(np.ascontiguousarray(colours))


def in_batches(images: Iterable[np.ndarray], size: int) -> Iterator[list[np.ndarray]]:
    """Lists of ``size`` images, or of fewer once they hold ``BATCH_PIXELS``."""
    batch: list[np.ndarray] = []
    for image in images:
        batch.append(image)
        if len(batch) >= size or sum(one[..., 0].size for one in batch) >= BATCH_PIXELS:
            yield batch
            batch = []
    if batch:
        yield batch
