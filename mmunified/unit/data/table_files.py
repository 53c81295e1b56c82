"""Reading CSV, TSV and JSONL files."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mmunified.data.files import MAX_JSON_BYTES, read_utf8
from mmunified.errors import UserError

Row = dict[str, str]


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
