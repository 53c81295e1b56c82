"""A run's work folder: one run at a time, and nothing of an earlier one is lost."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from mmunified.engine.saving import partial_name, write_error
from mmunified.errors import UserError

BEST, LAST = "best.pth", "last.pth"
# MMEngine's own hook leaves last_checkpoint, from which its --resume would go on.
RUN_FILES = (LAST, "last_checkpoint", BEST, "curves.png", "report.html", "samples.jpg")


def claim(folder: Path) -> BaseFileLock:
    """Keeps other processes' runs out, until the result is released or this process ends."""
    lock = FileLock(folder.resolve() / ".lock", is_singleton=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another run is using {folder}: stop it, or choose another") from None
    except OSError as error:
        raise write_error(folder, error) from error
    for name in RUN_FILES:  # left by a killed run
        (folder / partial_name(name)).unlink(missing_ok=True)
    return lock


def set_aside(folder: Path, names: Iterable[str], time: str) -> Path | None:
    """Moves the files that exist to a folder called before_TIME, and returns it."""
    found = [name for name in names if (folder / name).exists()]
    if not found:
        return None
    choices = (folder / f"before_{time}{f'-{n}' if n > 1 else ''}" for n in count(1))
    aside = next(one for one in choices if not any((one / name).exists() for name in found))
    aside.mkdir(exist_ok=True)
    for name in found:
        (folder / name).rename(aside / name)
    return aside
