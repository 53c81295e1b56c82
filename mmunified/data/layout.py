"""What folder and file names say: which split a file is in, and which image a label is for."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar

from mmunified.data.files import Files, fold, with_suffix
from mmunified.data.images import IMAGE_SUFFIXES
from mmunified.errors import UserError

T = TypeVar("T")

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "valset", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    "trainval": "trainval",
}
IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "pngimages"}
LABEL_FOLDERS = {"labels", "label", "annotations", "annotation", "xmls", "xml"}
ROLE_FOLDERS = IMAGE_FOLDERS | LABEL_FOLDERS
MATCHED_PARTS = 32  # of a listed path, from its end


@lru_cache(maxsize=1024)
def split_named(name: str) -> str | None:
    """The split that a name such as 'instances_val2017' or 'obj_train_data' speaks of."""
    words = re.findall(r"[a-z]+", re.sub(r"(?i)train[-_]val", "trainval", name).lower())
    # The last word wins, as in 'train_wheels_val', except in COCO's 'test-dev'.
    splits = [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]
    return "test" if {"test", "dev"} <= set(words) else splits[-1] if splits else None


@dataclass
class Folder:
    """A data set on disk: `own` files, which the user pointed at, among the `nearby` ones."""

    root: Path
    own: list[Path]
    nearby: list[Path]
    files: Files

    @classmethod
    def around(cls, source: Path, files: Files) -> "Folder":
        root = source if source.is_dir() else source.parent
        nearby = files.under(root)
        own = nearby if source.is_dir() else [source]
        if root.name.lower() in LABEL_FOLDERS or not with_suffix(nearby, IMAGE_SUFFIXES):
            # Labels alone. Only the usual neighbours are searched: others may be other data sets.
            root = root.parent
            nearby = nearby + files.under(root, recursive=False)
            for name in sorted(next(os.walk(root), ("", [], []))[1]):
                word = name.lower().rstrip("0123456789")
                if word in IMAGE_FOLDERS or word in SPLIT_WORDS or word == "imagesets":
                    nearby += files.under(root / name)
        if root.name.lower() in SPLIT_WORDS:
            # One split of a data set, whose class names may be a level up.
            above = files.under(root.parent, recursive=False)
            nearby = nearby + [
                path
                for path in above
                if path.name.lower() in ("data.yaml", "dataset.yaml", "classes.txt", "obj.names")
            ]
        return cls(root, own, list(dict.fromkeys(nearby)), files)

    @cached_property
    def images(self) -> list[Path]:
        return with_suffix(self.nearby, IMAGE_SUFFIXES)

    @cached_property
    def spellings(self) -> dict[str, Path]:
        return {fold(str(image)): image for image in self.images}

    def split_of(self, path: Path) -> str | None:
        """The split that the innermost folder to name one speaks of."""
        for name in reversed(path.parts[len(self.root.parts) : -1]):
            if split := split_named(name):
                return split
        return SPLIT_WORDS.get(self.root.name.lower())


def group_splits(members: Iterable[tuple[str | None, T]]) -> dict[str, list[T]]:
    """Group by split, training first. Members of no split train, unless others already do."""
    groups: dict[str, list[T]] = defaultdict(list)
    for split, member in members:
        groups[split or "other"].append(member)
    trainval = groups.pop("trainval", None)
    if "train" not in groups and (stand_in := trainval or groups.pop("other", None)):
        groups["train"] = stand_in
    order = dict.fromkeys(["train", "val", "test", *groups])
    return {split: groups[split] for split in order if split in groups}


def pair_labels(labels: Sequence[Path], images: Sequence[Path]) -> dict[Path, list[Path]]:
    """The images of each label file: none, one, or one in each of several image formats.

    Paths match but for folders such as images/ and labels/, or else by a name that is unique.
    """

    def place(path: Path) -> tuple[str, ...]:
        parts = (fold(part) for part in path.parts[:-1])
        return *(part for part in parts if part not in ROLE_FOLDERS), fold(path.stem)

    by_place = defaultdict(list)
    for image in images:
        by_place[place(image)].append(image)
    pairs = {}
    for label in labels:
        found = by_place.get(place(label), [])
        pairs[label] = [image for image in found if image.stem == label.stem] or found

    taken = {image for found in pairs.values() for image in found}
    by_name = defaultdict(list)
    for image in images:
        # Some tools write 'photo.jpg.xml'.
        for name in (image.stem, image.name):
            by_name[fold(name)].append(image)
    unpaired = [label for label in labels if not pairs[label]]
    claims = Counter(fold(label.stem) for label in unpaired)
    for label in unpaired:
        found = by_name.get(fold(label.stem), [])
        if len(found) == claims[fold(label.stem)] == 1 and found[0] not in taken:
            pairs[label] = found
    return pairs


def path_parts(name: str) -> tuple[str, ...]:
    parts = name.strip().replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", "."))


def locate_images(
    names: Sequence[str], listed_in: Path, split: str | None, folder: Folder
) -> list[Path | None]:
    """The image for each path that a file lists, which may have been written on another machine."""
    names = [name.strip().replace("\\", "/") for name in names]
    paths = [os.path.normpath(os.path.join(listed_in.parent, name)) for name in names]
    found = [
        Path(path) if path.lower().endswith(IMAGE_SUFFIXES) and folder.files.exists(path) else None
        for path in paths
    ]
    # Where the paths work as written, a namesake elsewhere is another image.
    if 2 * found.count(None) < len(found):
        homes = {os.path.dirname(image) for image in found if image}
        if len(homes) == 1:
            paths = [os.path.join(*homes, os.path.basename(path)) for path in paths]
        taken = set(found)
        guesses = (folder.spellings.get(fold(path)) for path in paths)
        return [
            image or (None if guess in taken else guess)
            for image, guess in zip(found, guesses, strict=True)
        ]

    matches = _match_endings(names, folder.images)
    if all(len(match) <= 1 for match in matches):
        return [
            image or next(iter(m.values()), None) for image, m in zip(found, matches, strict=True)
        ]

    votes = Counter(base for match in matches for base in match)

    def rank(base: Path) -> tuple[bool, bool, int, int]:
        shared = len(os.path.commonprefix([base.parts, listed_in.parts]))
        named = base.name.lower() in IMAGE_FOLDERS or base.name in listed_in.stem.split("_")
        return folder.split_of(base / "_") == split, named, shared, votes[base]

    best, second = sorted(votes, key=rank, reverse=True)[:2]
    if rank(best) == rank(second):
        raise UserError(
            f"The images that {listed_in} lists are in both {best} and {second}. "
            "Put the folder into each file name, or move one of the folders away."
        )
    return [image or match.get(best) for image, match in zip(found, matches, strict=True)]


def _match_endings(names: Sequence[str], images: Sequence[Path]) -> list[dict[Path, Path]]:
    """For each name, the images whose paths end most like it, by the folder before that ending."""
    listed = [path_parts(fold(name))[-MATCHED_PARTS:] for name in names]
    longest = max(map(len, listed), default=0)
    by_ending = defaultdict(list)
    for image in images:
        parts = path_parts(fold(str(image)))
        for length in range(1, min(longest, len(parts)) + 1):
            by_ending[parts[-length:]].append(image)
    lengths = [
        next((n for n in range(len(parts), 0, -1) if parts[-n:] in by_ending), 0)
        for parts in listed
    ]
    # A name that matches less well than most is missing: 'b/1.jpg' must not become 'a/1.jpg'.
    usual = max(Counter(filter(None, lengths)).items(), key=lambda item: item[1], default=(1, 0))[0]
    return [
        {image.parents[length - 1]: image for image in by_ending[parts[-length:]]}
        if length and length >= min(usual, len(parts))
        else {}
        for parts, length in zip(listed, lengths, strict=True)
    ]
