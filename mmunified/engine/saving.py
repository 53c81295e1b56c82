"""Files that are whole or absent, wherever the process stops."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmengine.runner import checkpoint

from mmunified.errors import UserError

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def partial_name(name: str) -> str:
    """What a file is called until it is complete."""
    return f".{name}.partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of ``path`` if the block succeeds."""
    partial = path.with_name(partial_name(path.name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("r+b") as file:  # Else a power cut could leave the new name empty.
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_error(path: Path, error: OSError) -> UserError:
    remedy = "Free some space" if error.errno in FULL_DISK else "Choose another place"
    return UserError(f"Cannot write {path}: {error.strerror}. {remedy}")


def save_checkpoint(content: dict, path: Path) -> None:
    with replacing(path) as partial:  # torch.save would hide the cause of a failure to write.
        checkpoint.save_checkpoint(content, str(partial))
