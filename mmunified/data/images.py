"""Image files. Every part of the product sees them upright, as 8-bit BGR."""

import os
import zlib
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from mmunified.data.files import walk
from mmunified.errors import UserError

IMAGE_SUFFIXES = (
    ".bmp",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
MAX_PIXELS = 160_000_000
END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
# Pillow signals a damaged file with any of these.
PILLOW_ERRORS = (OSError, SyntaxError, ValueError)


class ImageFacts(NamedTuple):
    """The upright size, the EXIF orientation, and a cheap key that copies of a file share."""

    width: int
    height: int
    orientation: int
    checksum: int


def find_images(folder: Path | str) -> list[Path]:
    """Every image under `folder`, sorted, without hidden files."""
    return sorted(map(Path, walk(Path(folder), IMAGE_SUFFIXES)))


def read_image(path: Path | str) -> np.ndarray:
    """The image as (H, W, 3) uint8 BGR, turned as its EXIF orientation says."""
    if header := _open_header(path):
        header.close()
    try:
        encoded = np.fromfile(path, np.uint8)
        image = cv2.imdecode(encoded, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except cv2.error:
        image = None
    if image is None:
        raise UserError(f"{path} is damaged or not an image. Save it again as JPEG or PNG.")
    return to_eight_bit(image)


def to_eight_bit(image: np.ndarray) -> np.ndarray:
    """Scale to uint8 from the smallest usual range that holds the values.

    Cameras store 10, 12 or 14 bits in 16-bit files, which dividing by 256 would leave near-black.
    """
    if image.dtype == np.uint8:
        return image
    values = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
    values -= values.min(initial=0)
    peak = float(values.max(initial=0))
    white = next((2**bits - 1 for bits in (8, 10, 12, 14, 16) if peak < 2**bits), peak)
    if image.dtype.kind == "f" and peak <= 1:
        white = 1
    return np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8)


def inspect_image(path: Path) -> ImageFacts:
    """Measure an image as `read_image` would return it, or raise `UserError` if it is unusable.

    A JPEG or PNG that ends as it should is not decoded.
    """
    try:
        with path.open("rb") as file:
            length = file.seek(0, os.SEEK_END)
            file.seek(length // 2)
            middle = file.read(4096)  # Uncompressed images often share their length and their end.
            file.seek(max(0, length - 1024))
            tail = file.read()
        size, orientation = None, 1
        if header := _open_header(path):
            with header:
                orientation = _orientation(header)
                if header.format in END_MARKERS:
                    if not tail.endswith(END_MARKERS[header.format]):
                        header.load()  # Raises if cut short; OpenCV may fill the rest with grey.
                    if orientation == 1:
                        size = header.size
                    elif header.format != "PNG":
                        size = header.size[::-1] if orientation > 4 else header.size
    except UserError:
        raise
    except PILLOW_ERRORS as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    width, height = size or read_image(path).shape[1::-1]
    return ImageFacts(
        width, height, orientation, (length % 2**31 << 32) + zlib.crc32(middle + tail)
    )


def _open_header(path: Path | str) -> Image.Image | None:
    """The undecoded image, or None if Pillow cannot tell. Refuses one that would fill memory."""
    try:
        header = Image.open(path)
        if header.width * header.height <= MAX_PIXELS:
            return header
        header.close()
    except Image.DecompressionBombError:
        pass
    except PILLOW_ERRORS:
        return None
    raise UserError(
        f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels. Reduce it or cut it up."
    )


def _orientation(header: Image.Image) -> int:
    # `getexif` would decode a PNG, and would obey XMP tags, which OpenCV does not.
    exif = Image.Exif()
    try:
        exif.load(header.info.get("exif", b""))
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except PILLOW_ERRORS:
        return 1
    return orientation if orientation in range(1, 9) else 1
