"""Finding damaged images before a run starts, and measuring the others."""

import hashlib
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from platformdirs import user_cache_path
from tqdm import tqdm

from mmunified.data.files import stamp_of
from mmunified.data.findings import Findings
from mmunified.data.images import JPEG_FORMATS, naming_damage, read_header, read_image
from mmunified.errors import UserError

REMEMBERED_BYTES = 32 * 1024**2  # Fewer are checked again in a moment.
_JPEG_COMPLAINT = "Corrupt JPEG data"
_JPEG_MARKER, _JPEG_END = re.compile(rb"\xff[^\0\xff]"), b"\xff\xd9"
_SCAN, _BASELINE, _METADATA = 0xDA, 0xC0, range(0xE0, 0xFF)
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


class ImageFacts(NamedTuple):
    """The upright size, the EXIF orientation, and a cheap key that copies of a file share.

    Stray bytes in a JPEG are a sign of damage, but some cameras write them into every file.
    """

    width: int
    height: int
    orientation: int
    checksum: int
    has_stray_bytes: bool = False


def inspect_images(paths: Iterable[Path], findings: Findings) -> dict[Path, ImageFacts]:
    """The facts of each usable image. Those of a large folder are kept until a file changes."""
    paths = list(dict.fromkeys(paths))
    known = cache(_recall)
    places = [(known(folder), folder, name) for folder, name in map(os.path.split, paths)]

    def look_up(index: int) -> tuple[ImageFacts | UserError, int]:
        """Also gives the number of bytes that it had to check."""
        records, _, name = places[index]
        stamp = list(stamp_of(paths[index]) or [0])
        if name in records and records[name][0] == stamp:
            return ImageFacts(*records[name][1]), 0
        try:
            records[name] = stamp, inspect_image(paths[index])
        except UserError as error:
            return error, 0
        return records[name][1], stamp[0]

    usable, checked = {}, Counter[str]()
    with ThreadPool(min(8, os.cpu_count() or 1)) as pool:
        outcomes = pool.imap(look_up, range(len(paths)), chunksize=32)
        progress = tqdm(paths, "Checking images", unit="image", delay=2, leave=False, disable=None)
        for path, (_, folder, _), (facts, size) in zip(progress, places, outcomes, strict=True):
            if isinstance(facts, UserError):
                findings.add("dropped", "images that cannot be read", str(facts).rstrip("."))
                continue
            if facts.has_stray_bytes:
                findings.add("suspicious", "JPEG files with stray bytes, perhaps damaged", path)
            usable[path] = facts
            checked[folder] += size
    for folder, size in checked.items():
        if size >= REMEMBERED_BYTES:
            with suppress(OSError):
                _memory_of(folder).parent.mkdir(parents=True, exist_ok=True)
                _memory_of(folder).write_text(json.dumps(known(folder)))
    return usable


def _memory_of(folder: str) -> Path:
    name = hashlib.sha256(os.fsencode(os.path.abspath(folder))).hexdigest()
    return user_cache_path("mmunified") / "images-2" / f"{name}.json"


def _recall(folder: str) -> dict:
    """By file name, the stamp and facts. Another process may be halfway through writing them."""
    with suppress(OSError, ValueError):
        return json.loads(_memory_of(folder).read_bytes())
    return {}


def inspect_image(path: Path) -> ImageFacts:
    """Measure an image as `read_image` would return it, or raise `UserError` if it is unusable.

    A sound JPEG or PNG is not decoded in full: the one is checked at an eighth of its size, and
    the other by its checksums.
    """
    header = read_header(path)
    with naming_damage(path):
        content = path.read_bytes()
        complaint = _jpeg_complaint(path, content) if header.format in JPEG_FORMATS else None
    if complaint == "" or header.format == "PNG" and _is_sound_png(path, content):
        width, height = header.size[::-1] if header.orientation > 4 else header.size
    else:
        height, width = read_image(path).shape[:2]
    # Uncompressed images often share their length and their end. Checkpoints store this key.
    sampled = content[len(content) // 2 : len(content) // 2 + 4096] + content[-1024:]
    key = (len(content) % 2**31 << 32) + zlib.crc32(sampled)
    return ImageFacts(width, height, header.orientation, key, _JPEG_COMPLAINT in (complaint or ""))


def _jpeg_complaint(path: Path, content: bytes) -> str:
    """What libjpeg objects to, if anything. Raises if pixels are lost.

    OpenCV and Pillow pass over such damage, and return a picture that is partly grey or shifted.
    """
    import simplejpeg

    tables, scans = _jpeg_picture(content)
    try:
        simplejpeg.decode_jpeg(tables + scans, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        complaint = str(error)
        # A lost disk sector also shows as bytes left over, once its zeros have been decoded.
        has_hole = bytes(512) in scans.removesuffix(_JPEG_END).rstrip(b"\0")
        if _JPEG_COMPLAINT in complaint and ("extraneous" not in complaint or has_hole):
            raise
        with Image.open(path) as image:
            image.load()  # Raises if it is cut short.
        return complaint
    return ""


def _jpeg_picture(content: bytes) -> tuple[bytes, bytes]:
    """The tables and the scans, without metadata, or the video or depth map that a phone appends.

    libjpeg stops at its first complaint, so a harmless one would hide damage, or pass for it.
    """
    tables, position, is_baseline = bytearray(content[:2]), 2, False
    while marker := _JPEG_MARKER.search(content, position):
        code, start = marker[0][1], marker.end()
        position = start + int.from_bytes(content[start : start + 2], "big")
        is_baseline |= code == _BASELINE
        if code not in _METADATA:
            tables += content[marker.start() : position]
        if code == _SCAN:
            break
    if is_baseline:  # Samsung's phones leave these unused fields of the scan at 0.
        tables[-3:] = 0, 63, 0
    return bytes(tables), b"".join(content[position:].partition(_JPEG_END)[:2])


def _is_sound_png(path: Path, content: bytes) -> bool:
    with suppress(UserError), naming_damage(path), Image.open(path) as image:
        image.verify()
        return content.endswith(_PNG_END)
    return False
