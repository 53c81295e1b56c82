"""Writing a command's output files."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mmunified.errors import UserError


@contextmanager
def writing_to(path: Path) -> Iterator[Path]:
    """Creates the file's folder, and names the file if anything in the block cannot write."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out") from error


class JsonList:
    """A list that grows on disk, an item to a line. The file is valid JSON after each addition.

    Args:
        opening, closing: The text around the items.
    """

    def __init__(self, path: Path, opening: str = "[", closing: str = "]") -> None:
        self.path, self._closing = path, f"\n{closing}\n".encode()
        self._end = self._start = len(opening.encode())
        with writing_to(path):
            path.write_bytes(opening.encode() + self._closing)

    def extend(self, items: Sequence[dict]) -> None:
        text = "".join(f",\n{json.dumps(item)}" for item in items).encode()
        if self._end == self._start:
            text = text.removeprefix(b",")
        with writing_to(self.path):
            try:
                self._finish_with(text)
            except BaseException:  # A full disk, or Ctrl-C.
                self._finish_with(b"")
                raise
        self._end += len(text)

    def _finish_with(self, text: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(self._end)
            file.write(text + self._closing)
            file.truncate()
