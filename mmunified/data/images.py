"""Image files. Every part of the product sees them upright, as 8-bit BGR."""

import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from mmunified.data.files import check_size, walk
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
MAX_IMAGE_BYTES = 2 * 1024**3
ANY_DEPTH = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
JPEG_FORMATS = ("JPEG", "MPO")
_PNG_START, _EXIF_BYTES = b"\x89PNG\r\n\x1a\n", 2**16
_REDUCTIONS = {n: getattr(cv2, f"IMREAD_REDUCED_COLOR_{n}") for n in (8, 4, 2)}
# For each EXIF orientation that needs one, `cv2.flip`'s code. From 5, it follows a transposition.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


class Header(NamedTuple):
    """`size` is the stored width and height. Pillow would cut 16-bit colour to its top 8 bits."""

    format: str | None
    size: tuple[int, int]
    orientation: int
    is_deep_colour: bool = False


def find_images(folder: Path | str) -> list[Path]:
    """Every image under `folder`, sorted, without hidden files."""
    return sorted(map(Path, walk(Path(folder), IMAGE_SUFFIXES)))


@contextmanager
def naming_damage(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UserError(
            f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels. Reduce it or cut it up."
        ) from error
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # Damage surfaces as almost any exception.
        raise UserError(
            f"{path} is damaged or not an image. Save it again as JPEG or PNG."
        ) from error


def read_image(path: Path | str) -> np.ndarray:
    """The image as (H, W, 3) uint8 BGR, turned as its EXIF orientation says."""
    return _decode(path, read_header(path), ANY_DEPTH)


def read_reduced(path: Path | str, long_side: int, short_side: int = 1) -> tuple[np.ndarray, int]:
    """The image divided by 1, 2, 4 or 8, and that number. Its sides stay at least those given.

    A JPEG decodes several times faster so. The number divides both sides, so boxes stay exact.
    """
    header = read_header(path)
    short, long = sorted(header.size)
    for n, flags in _REDUCTIONS.items() if header.format in JPEG_FORMATS else ():
        if short % n == long % n == 0 and long >= n * long_side and short >= n * short_side:
            return _decode(path, header, flags), n
    return _decode(path, header, ANY_DEPTH), 1


def _decode(path: Path | str, header: Header, flags: int) -> np.ndarray:
    with naming_damage(path):
        if header.format == "TIFF" and not header.is_deep_colour:
            # OpenCV multiplies by alpha here, fails on 32-bit grey, and passes over damage.
            with open(path, "rb") as file:
                return from_pillow(Image.open(file))
        # Which formats OpenCV would turn depends on its version. It always turns a TIFF.
        image = cv2.imdecode(np.fromfile(path, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
        if image is None:
            raise ValueError("OpenCV cannot decode it")
    return _upright(to_eight_bit(image), 1 if header.format == "TIFF" else header.orientation)


def from_pillow(image: Image.Image) -> np.ndarray:
    """What `read_image` gives for its file. Pillow itself turns a TIFF as it loads."""
    orientation = 1 if image.format == "TIFF" else _orientation(image.info.get("exif"), {})
    if image.mode.startswith(("I", "F")):  # convert() would clip these
        pixels = cv2.cvtColor(to_eight_bit(np.asarray(image)), cv2.COLOR_GRAY2BGR)
    else:
        pixels = cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)
    return _upright(pixels, orientation)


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


def read_header(path: Path | str) -> Header:
    """Decodes nothing, and refuses an image that would fill memory."""
    check_size(path, MAX_IMAGE_BYTES)
    with naming_damage(path), open(path, "rb") as file:
        header = _png_header(file) if file.read(8) == _PNG_START else _pillow_header(file)
        if int(header.size[0]) * int(header.size[1]) > MAX_PIXELS:
            raise Image.DecompressionBombError
    return header


def _pillow_header(file: BinaryIO) -> Header:
    try:
        image = Image.open(file)
    except UnidentifiedImageError:  # Pillow has no mode for a TIFF of floating-point colour.
        exif = Image.Exif()
        file.seek(0)
        exif.load_from_fp(file)
        return Header("TIFF", (exif[Tag.ImageWidth], exif[Tag.ImageLength]), 1, True)
    tags = getattr(image, "tag_v2", {})
    bits, orientation = tags.get(Tag.BitsPerSample, ()), _orientation(image.info.get("exif"), tags)
    return Header(image.format, image.size, orientation, len(bits) > 1 and bits[0] > 8)


def _png_header(file: BinaryIO) -> Header:
    """Pillow refuses a PNG for its metadata, such as a profile or an editor's history of 1 MiB."""
    chunks: dict[bytes, bytes] = {}
    length, kind = struct.unpack(">I4s", file.read(8))
    while kind != b"IDAT" and kind.isalpha():
        end = file.tell() + length + 4  # after the checksum
        if kind in (b"IHDR", b"eXIf"):
            chunks.setdefault(kind, file.read(min(length, _EXIF_BYTES)))
        file.seek(end)
        length, kind = struct.unpack(">I4s", file.read(8))
    size = struct.unpack_from(">II", chunks[b"IHDR"])
    return Header("PNG", size, _orientation(chunks.get(b"eXIf"), {}))


def _orientation(exif: bytes | None, tags: Mapping) -> int:
    # `getexif` would obey XMP tags, which browsers do not. `tags` are a TIFF's own.
    with suppress(Exception):  # Broken EXIF spoils no pixel.
        if exif:
            tags = Image.Exif()
            tags.load(exif)
        if tags.get(Tag.Orientation) in range(1, 9):
            return int(tags[Tag.Orientation])
    return 1


def _upright(image: np.ndarray, orientation: int) -> np.ndarray:
    image = cv2.transpose(image) if orientation > 4 else image
    return cv2.flip(image, _FLIPS[orientation]) if orientation in _FLIPS else image
