"""Reading the lists of names, JSON files and images of UniT's data sets."""

import json
import logging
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
