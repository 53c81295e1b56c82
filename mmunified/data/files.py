"""Walking folders and reading label files, remembering enough to notice later edits."""

import gc
import os
import stat
import time
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

from mmunified.errors import UserError

MAX_JSON_BYTES = 2 * 1024**3
MAX_TEXT_BYTES = 64 * 1024**2
# FAT's clock. A file any younger could be edited again without its time changing.
CLOCK_TICK_NS = 2 * 10**9

KEPT_READINGS = 8  # A model of several tasks reads their folders in turn.

T = TypeVar("T")
Stamp = tuple[int, int, int] | None


def walk(folder: Path, suffixes: Collection[str], recursive: bool = True) -> Iterator[str]:
    """Files with these lower-case suffixes, without hidden ones. Follows links, but not loops."""
    pending = [(str(folder), frozenset[str]())]
    while pending:
        current, ancestors = pending.pop()
        real = os.path.realpath(current)
        if real in ancestors:
            continue
        _, folders, names = next(os.walk(current), ("", [], []))
        for name in sorted(names):
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in suffixes:
                yield os.path.join(current, name)
        pending += [
            (os.path.join(current, name), ancestors | {real})
            for name in sorted(folders, reverse=True)
            if recursive and not name.startswith(".") and name not in ("__MACOSX", "@eaDir")
        ]


def stamp_of(path: Path | str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Files:
    """The readers' view of the disk, which can tell whether what they saw has changed since."""

    def __init__(self, suffixes: Collection[str]) -> None:
        self._suffixes = suffixes
        self._opened_ns = time.time_ns()
        self._listings: dict[tuple[Path, bool], list[str]] = {}
        self._stamps: dict[str, Stamp] = {}

    def under(self, folder: Path, recursive: bool = True) -> list[Path]:
        if (folder, recursive) not in self._listings:
            paths = self._listings[folder, recursive] = list(
                walk(folder, self._suffixes, recursive)
            )
            self._stamps.update(
                (path, stamp_of(path)) for path in paths if path not in self._stamps
            )
        return [Path(path) for path in self._listings[folder, recursive]]

    def exists(self, path: Path | str) -> bool:
        if str(path) not in self._stamps:
            self._stamps[str(path)] = stamp_of(str(path))
        return self._stamps[str(path)] is not None

    def unchanged(self) -> bool:
        return all(
            stamp_of(path) == stamp
            and not (stamp and abs(self._opened_ns - stamp[1]) < CLOCK_TICK_NS)
            for path, stamp in self._stamps.items()
        ) and all(
            list(walk(folder, self._suffixes, recursive)) == paths
            for (folder, recursive), paths in self._listings.items()
        )


class Readings(Generic[T]):
    """Reads a folder or file with `read`, and again only once something that it saw has changed."""

    def __init__(self, read: Callable[[Path, Files], T], suffixes: Collection[str]) -> None:
        self._read, self._suffixes = read, suffixes
        self._kept: dict[Path, tuple[Files, T]] = {}

    def __call__(self, source: Path | str, remedy: str) -> T:
        if not str(source) or not os.path.exists(os.path.expanduser(source)):
            raise UserError(f"'{source}' does not exist. {remedy}")
        source = Path(os.path.abspath(os.path.expanduser(source)))
        if source in self._kept and not self._kept[source][0].unchanged():
            del self._kept[source]
        if source not in self._kept:
            self._kept = dict(list(self._kept.items())[1 - KEPT_READINGS :])
            files = Files(self._suffixes)
            with paused_collector():
                self._kept[source] = files, self._read(source, files)
        return self._kept[source][1]


@contextmanager
def paused_collector() -> Iterator[None]:
    """A large file becomes millions of objects without cycles, which the collector would rescan."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def check_size(path: Path | str, limit: int) -> None:
    """Refuses a file that is too large, and a device or a pipe, which may never end."""
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"Cannot read {path}: it is not a plain file.")
    if status.st_size > limit:
        raise UserError(f"{path} is over the limit of {limit // 1024**2:,} MiB. Split it up.")


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    check_size(path, limit)
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_utf8(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The numbered lines that say something, without surrounding spaces and quotes."""
    text = read_utf8(path)
    lines = (line.strip().strip("\"'\ufeff\x1a").strip() for line in text.splitlines())
    return [(number, line) for number, line in enumerate(lines, start=1) if line]


def fold(text: str) -> str:
    """A key that ignores case, kinds of space, and macOS's way of storing accents."""
    return unicodedata.normalize("NFKC", text).casefold()


def with_suffix(paths: list[Path], suffixes: Collection[str]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in suffixes]
