"""The files that a command line names, and the places of their results."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from mmunified.data.files import fold, walk
from mmunified.data.images import IMAGE_SUFFIXES
from mmunified.errors import UserError
from mmunified.workflows.prediction.video import VIDEO_SUFFIXES

_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png", ".mp4")


@dataclass(frozen=True)
class Source:
    """An image or video file.

    Attributes:
        name: Its path from the folder that all inputs share.
        picture: Its drawn copy's path from the output folder.
        stem: A path with no suffix for its other files. Both are unique, even ignoring case.
    """

    path: Path
    name: Path
    picture: Path
    stem: Path

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(inputs: Sequence[str | Path], out: Path) -> list[Source]:
    """Each file once, in the order given. A folder or a pattern gives its images and videos."""
    files: dict[str, Path] = {}
    for given in inputs:
        for path in _expand(Path(given), out.resolve()):
            files.setdefault(os.path.abspath(path), path)
    if not files:
        raise UserError("Give at least one image, video, folder or pattern")
    root = os.path.commonpath([os.path.dirname(path) for path in files])
    names = [Path(os.path.relpath(path, root)) for path in files]
    pictures = _distinct([_picture_name(name) for name in names])
    stems = [text.with_suffix("") for text in _distinct([n.with_suffix(".txt") for n in names])]
    return list(map(Source, files.values(), names, pictures, stems))


def refuse_drawing_among(sources: Sequence[Source], out: Path) -> None:
    """A picture could replace its original, or be an input the next time."""
    pictures = [out / source.picture for source in sources]
    folders = {folder.resolve() for folder in {source.path.parent for source in sources}}
    if clash := folders & {folder.resolve() for folder in {path.parent for path in pictures}}:
        raise UserError(f"Pictures would be written among the inputs in {min(clash)}: change --out")


def _expand(given: Path, out: Path) -> list[Path]:
    if os.path.isfile(given):
        return [given]
    if os.path.isdir(given):
        top, matches = given, [given]
    elif glob.has_magic(str(given)):
        pattern = given.expanduser()
        top = next(folder for folder in pattern.parents if not glob.has_magic(str(folder)))
        matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))
    else:
        raise UserError(f"{given} does not exist. Give images, videos, folders or a pattern")
    found = [path for match in matches for path in _media(match)]
    if top.resolve() in out.parents:  # Earlier pictures are not inputs.
        found = [path for path in found if out not in path.resolve().parents]
    if not found:
        raise UserError(f"There are no images or videos in {given}. Check the path")
    return found


def _media(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from sorted(map(Path, walk(path, _SUFFIXES)))
    elif path.suffix.lower() in _SUFFIXES:
        yield path


def _picture_name(name: Path) -> Path:
    if name.suffix.lower() in _KEPT_SUFFIXES:
        return name
    return Path(f"{name}.mp4" if name.suffix.lower() in VIDEO_SUFFIXES else f"{name}.jpg")


def _distinct(names: list[Path]) -> list[Path]:
    """The names, with a number added to each repeat."""
    wanted, given, distinct = {fold(str(name)) for name in names}, set(), []
    for name in names:
        if fold(str(name)) in given:
            numbered = (name.with_stem(f"{name.stem}-{number}") for number in count(2))
            name = next(one for one in numbered if fold(str(one)) not in wanted)
            wanted.add(fold(str(name)))
        given.add(fold(str(name)))
        distinct.append(name)
    return distinct
