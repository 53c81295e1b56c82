"""Reading tables, lists of names, JSON and folders of images."""

import csv
import io
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmengine.logging import print_log

from mmunified.data.files import MAX_JSON_BYTES, read_utf8
from mmunified.data.findings import Findings
from mmunified.data.images import find_images
from mmunified.data.inspection import ImageFacts, inspect_image, inspect_images
from mmunified.errors import UserError, listing, printable

Row = dict[str, str]
Paths = str | Path | Sequence[str | Path]


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else [*map(Path, paths)]


def read_names(path: str | Path) -> list[str]:
    """One name on each line. Quotes stay: VQA has answers such as 6'."""
    return [name for line in read_utf8(Path(path)).splitlines() if (name := line.strip())]


@contextmanager
def reading_json(path: str | Path, kind: str) -> Iterator[Any]:
    """The file's content. Within the block, a missing or mistyped field is blamed on the file."""
    try:
        yield json.loads(read_utf8(Path(path), MAX_JSON_BYTES))
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not {kind}: {problem}. Check the file.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be {kind}. Check the file.") from error


def images_by_stem(folders: Paths) -> dict[str, Path]:
    """Every image under the folders, by its name without the extension."""
    found = {path.stem: path for folder in as_paths(folders) for path in find_images(folder)}
    if not found:
        raise UserError(f"{listing([*map(str, as_paths(folders))])} has no images: check the path")
    return found


def checked_images(places: Mapping[str, object]) -> dict[str, ImageFacts]:
    """The facts of each image. An unusable one is refused, with the place that names it."""
    findings = Findings()
    usable = inspect_images(map(Path, places), findings)
    facts = {}
    for path, place in places.items():
        try:
            facts[path] = usable.get(Path(path)) or inspect_image(Path(path))
        except UserError as error:
            raise UserError(f"{place}: {error} Correct or remove what names it") from error
    warn_of(findings)
    return facts


def warn_of(findings: Findings) -> None:
    for line in findings.lines():
        print_log(printable(line), "current", logging.WARNING)


def read_table(path: Path, skipped: list[int] | None = None) -> Iterator[tuple[int, Row]]:
    """The numbered rows of a CSV, TSV or JSONL file, with column names in lower case.

    As in GLUE, a quote in a TSV file is an ordinary character, unless the header starts with one.

    Args:
        skipped: Collects the lines that lack fields. Without it, they are refused.
    """
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".jsonl"):
        raise UserError(f"{path} must end in .csv, .tsv or .jsonl")
    # Not splitlines(), which also breaks at form feeds and Unicode's separators.
    lines = io.StringIO(read_utf8(path, MAX_JSON_BYTES), newline=None)
    if suffix == ".jsonl":
        yield from _json_rows(path, lines)
        return
    records = ((n, cells) for n, cells in _records(path, lines) if "".join(cells).strip())
    header = [_column(name) for name in next(records, (0, []))[1]]
    if repeated := [name for name, uses in Counter(header).items() if name and uses > 1]:
        raise UserError(f"{path} has the column {repeated[0]!r} twice: rename one")
    for number, cells in records:
        if len(cells) >= len(header) and not "".join(cells[len(header) :]).strip():
            yield number, dict(zip(header, map(str.strip, cells), strict=False))
        elif skipped is not None and len(cells) < len(header):
            skipped.append(number)
        else:
            raise UserError(
                f"{path}:{number} has {len(cells)} fields and the header {len(header)}. Start the "
                "file with its header, and check this line's separators and quotes."
            )


def _column(name: str) -> str:
    return name.strip().strip('"').lower()


def _records(path: Path, lines: io.StringIO) -> Iterator[tuple[int, list[str]]]:
    header = next((line.lstrip() for line in lines if line.strip()), "")
    lines.seek(0)
    if path.suffix.lower() == ".tsv" and not header.startswith('"'):
        yield from enumerate((line.rstrip("\n").split("\t") for line in lines), start=1)
        return
    delimiter = max(",;\t", key=header.count)  # Much of the world's Excel writes semicolons.
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{start}: {error}. Check the quotes from there on.") from error


def _json_rows(path: Path, lines: io.StringIO) -> Iterator[tuple[int, Row]]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                fields = json.loads(line).items()
            except (ValueError, AttributeError, RecursionError) as error:
                raise UserError(f"{path}:{number} is not one JSON object: correct it") from error
            yield number, {_column(key): "" if v is None else str(v).strip() for key, v in fields}
