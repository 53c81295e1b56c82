"""What a YOLO data set says about itself: data.yaml, or Darknet's train.txt and valid.txt."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mmunified.data.classes import clean_name
from mmunified.data.files import read_bytes, read_lines, with_suffix
from mmunified.data.findings import Findings
from mmunified.data.images import IMAGE_SUFFIXES
from mmunified.data.layout import SPLIT_WORDS, Folder, locate_images, path_parts, split_named
from mmunified.data.records import Members
from mmunified.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
MAX_YAML_BYTES = 1024**2
MAX_PATH_LENGTH = 4096


class Index(NamedTuple):
    """`members` is empty where the data set leaves its splits to the folder names."""

    members: Members
    names: list[str] | None = None
    has_keypoints: bool = False


def read_index(folder: Folder, findings: Findings) -> Index:
    found = _find_settings(folder)
    if found is None:
        return Index(_from_lists(folder, findings))
    path, settings = found
    members: Members = []
    # A file above the folder describes more than the user pointed at.
    for key, value in settings.items() if path.is_relative_to(folder.root) else ():
        if key not in SPLIT_WORDS:
            continue
        split, listed = SPLIT_WORDS[key], value if isinstance(value, list) else [value]
        for entry in dict.fromkeys(_text(one, key, path) for one in listed):
            if entry in ("", "null", "~", "None"):
                continue
            target = _resolve(entry, path, _text(settings.get("path", ""), "path", path), folder)
            if target is None:
                findings.add("dropped", "splits that were not found", f"'{key}: {entry}' in {path}")
            elif target.is_dir():
                images = with_suffix(folder.files.under(target), IMAGE_SUFFIXES)
                members += [(split, image) for image in images]
            else:
                members += _read_list(target, split, folder, findings)
    return Index(members, _names(settings, path), "kpt_shape" in settings)


def _text(value: Any, key: str, path: Path) -> str:
    # Printing anything else could take gigabytes: YAML's aliases nest.
    if not isinstance(value, str) or len(value) > MAX_PATH_LENGTH:
        wanted = "a number" if key == "nc" else "the path of a folder or of a list of images"
        raise UserError(f"{path}: '{key}' must be {wanted}. Correct it.")
    return value


def _find_settings(folder: Folder) -> tuple[Path, dict[str, Any]] | None:
    """The outermost YAML file that has `names`."""
    given = with_suffix(folder.own, YAML_SUFFIXES)
    found: list[tuple[Path, dict[str, Any]]] = []
    for path in sorted(
        given or with_suffix(folder.nearby, YAML_SUFFIXES), key=lambda p: len(p.parts)
    ):
        if found and len(path.parts) > len(found[0][0].parts):
            break
        expected = folder.own == [path] or path.stem.lower() in ("data", "dataset")
        try:
            # The base loader keeps classes such as 'no' and '007' as they are written.
            settings = yaml.load(read_bytes(path, MAX_YAML_BYTES), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError, UserError) as error:
            if expected:
                cause = " ".join(str(error).split())
                raise UserError(f"{path} is not valid UTF-8 YAML. Correct it: {cause}") from error
            continue
        if isinstance(settings, dict) and ("names" in settings or expected):
            found.append((path, settings))
    if len(found) > 1:
        raise UserError(
            f"Both {found[0][0]} and {found[1][0]} describe the data. Give one of them."
        )
    return found[0] if found else None


def _names(settings: dict[str, Any], path: Path) -> list[str] | None:
    names = settings.get("names")
    if not names:
        return None
    if isinstance(names, dict) and set(names) == {str(index) for index in range(len(names))}:
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(
            f"{path}: 'names' must be a list such as [cat, dog], or number them from 0 with no gap."
        )
    if _text(settings.get("nc", str(len(names))), "nc", path) != str(len(names)):
        raise UserError(
            f"{path}: 'nc' is {settings['nc']!r:.20}, but there are {len(names)} names. Correct it."
        )
    return [clean_name(name, f"{path}: names") for name in names]


def _resolve(entry: str, settings_path: Path, base: str, folder: Folder) -> Path | None:
    """Find a split although the data set may have moved since its paths were written."""
    here, entry = settings_path.parent, entry.replace("\\", "/")
    parts = path_parts(entry)
    # Leading folders may go, but not the one that tells this split from the others.
    last = max((n for n, part in enumerate(parts) if split_named(part)), default=len(parts) - 1)
    candidates = [
        # Roboflow writes '../train/images' for a folder beside the file.
        here.joinpath(*(part for part in parts if part != "..")),
        here / entry,
        *(here.joinpath(*parts[start:]) for start in range(1, last + 1)),
    ]
    if base_parts := path_parts(base):
        candidates.insert(0, here / os.path.expanduser(base.replace("\\", "/")) / entry)
        candidates.append(here / base_parts[-1] / entry)
    normalised = (Path(os.path.normpath(candidate)) for candidate in candidates)
    return next(filter(folder.files.exists, normalised), None)


def _from_lists(folder: Folder, findings: Findings) -> Members:
    lists = [
        (path, SPLIT_WORDS[path.stem.lower()])
        for path in with_suffix(folder.nearby, [".txt"])
        if path.stem.lower() in SPLIT_WORDS
        and any(line.lower().endswith(IMAGE_SUFFIXES) for _, line in read_lines(path))
    ]
    return [member for path, split in lists for member in _read_list(path, split, folder, findings)]


def _read_list(path: Path, split: str, folder: Folder, findings: Findings) -> Members:
    lines = read_lines(path)
    images = locate_images([line for _, line in lines], path, split, folder)
    for (number, line), image in zip(lines, images, strict=True):
        if image is None:
            findings.add("dropped", "images that were not found", f"{line:.200} in {path}:{number}")
    return [(split, image) for image in images if image]
