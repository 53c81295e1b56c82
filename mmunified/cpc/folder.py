"""`read_images`: a folder of images, with whatever splits and classes its names show."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mmunified.data import read_data
from mmunified.data.files import Files, Readings, fold, walk, with_suffix
from mmunified.data.findings import Findings
from mmunified.data.images import IMAGE_SUFFIXES
from mmunified.data.inspection import inspect_images
from mmunified.data.layout import IMAGE_FOLDERS, split_named
from mmunified.data.reading import SUFFIXES
from mmunified.errors import UserError, check_choice, printable

VALIDATION_SHARE = 0.1
MAX_VALIDATION_IMAGES = 1000
_RUN_PICTURES = ("samples.jpg", "curves.png")  # of a run whose --out is within its data


class Picture(NamedTuple):
    path: Path
    class_name: str | None  # the folder that it is in
    fingerprint: int


@dataclass(frozen=True)
class ImageFolder:
    """Attributes are as for ``LabelledData``. ``has_boxes`` tells that it is also one of those."""

    source: Path
    splits: dict[str, list[Picture]]
    findings: Findings
    has_boxes: bool
    held_out: bool

    def split(self, name: str) -> list[Picture]:
        check_choice(f"For {self.source}, split", name, self.splits)
        return self.splits[name]

    @property
    def scored_split(self) -> str:
        """The one to test on, unless another is asked for."""
        return "test" if "test" in self.splits else "val"

    @property
    def trainable(self) -> list[Picture]:
        """The images that the folder itself does not set aside."""
        held = self.splits["val"] if self.held_out else []
        return list(dict.fromkeys(self.splits["train"] + held))

    def report(self) -> str:
        lines = [f"{self.source}: images"]
        held_out = self.held_out and self.splits["val"] != self.splits["train"]
        for name, pictures in self.splits.items():
            note = ", held out from train" if name == "val" and held_out else ""
            lines.append(f"  {name:<5} {len(pictures):>7,} images{note}")
        return printable("\n".join(lines + self.findings.lines()))


def read_images(source: Path | str) -> ImageFolder:
    """Every readable image, as 'train', 'val' and perhaps 'test'.

    The splits are those of a detection data set, or else of folders named like them. If there is
    no 'val', some of 'train' is held out. No copy of a 'val' or 'test' image stays in 'train'.
    """
    return _readings(source, "Give a folder of images.")


def fingerprints(paths: Iterable[Path], findings: Findings) -> dict[Path, int]:
    """For each readable image, a key that its copies share."""
    return {path: facts.checksum for path, facts in inspect_images(paths, findings).items()}


def _read(source: Path, files: Files) -> ImageFolder:
    findings = Findings()
    files.exists(source)
    paths = [
        path
        for path in with_suffix(files.under(source), IMAGE_SUFFIXES)
        if path.name not in _RUN_PICTURES or not path.with_name("config.py").exists()
    ]
    labelled = _splits_by_labels(source, paths, findings)
    stems = {path.stem for path in labelled}  # Under such a name elsewhere lies its mask.
    named = _places_by_name(source, sorted(paths))
    places = {path: place for path, place in named.items() if path.stem not in stems}
    for path in sorted(named.keys() - places.keys() - labelled.keys()):
        findings.add("dropped", "namesakes of labelled images, taken for their masks", path)
    places |= {path: (split, None) for path, split in labelled.items()}

    splits: dict[str, list[Picture]] = {"train": [], "val": [], "test": []}
    for path, fingerprint in fingerprints(places, findings).items():
        split, class_name = places[path]
        splits[split].append(Picture(path, class_name, fingerprint))
    set_aside = {picture.fingerprint for picture in splits["val"] + splits["test"]}
    for picture in splits["train"]:
        if picture.fingerprint in set_aside:
            findings.add("dropped", "training images that are also in val or test", picture.path)
    splits["train"] = [one for one in splits["train"] if one.fingerprint not in set_aside]
    if not splits["train"]:
        problem = f"Found no images to train on in {source}. Give a folder of JPEG or PNG files."
        raise UserError("\n".join([problem, *findings.lines()]))
    held_out = not splits["val"]
    if held_out:
        splits["train"], splits["val"] = _hold_out(splits["train"], findings)
    kept = {name: pictures for name, pictures in splits.items() if pictures}
    return ImageFolder(source, kept, findings, bool(labelled), held_out)


_readings = Readings(_read, SUFFIXES)


def _places_by_name(root: Path, paths: list[Path]) -> dict[Path, tuple[str, str | None]]:
    """Each image's split and class, from ``[SPLIT/][CLASS/]image``."""
    folders = {
        path: [
            name for name in path.relative_to(root).parts[:-1] if fold(name) not in IMAGE_FOLDERS
        ]
        for path in paths
    }
    named = {split_named(names[0]) for names in folders.values() if names}
    # Beside "bus" and "car", "train" is a class.
    has_splits = bool(named & {"train", "trainval"}) and bool(
        named & {"val", "test"} or None not in named
    )
    places = {}
    for path, names in folders.items():
        split = split_named(names[0]) if has_splits and names else None
        classes = names if not has_splits else names[1:] if split else []
        places[path] = split if split in ("val", "test") else "train", next(iter(classes), None)
    return places


def _splits_by_labels(source: Path, images: list[Path], findings: Findings) -> dict[Path, str]:
    """The split of each image that has box labels."""
    stems = {image.stem for image in images}
    if source.is_dir() and not any(
        not name.lower().endswith(".txt") or Path(name).stem in stems
        for name in walk(source, (".json", ".xml", ".txt"))
    ):
        return {}
    try:
        data = read_data(source)
    except UserError as error:
        if not source.is_dir():
            raise
        cause = str(error).partition(". ")[0]
        findings.add("suspicious", "files not read as labels, so they set no image aside", cause)
        return {}
    if "train" not in data.splits:
        return {sample.path: "train" for sample in data.everything}
    # With very few images, 'val' repeats 'train'.
    names = [name for name in ("test", "val", "train") if name in data.splits]
    return {sample.path: name for name in names for sample in data.splits[name]}


def _hold_out(pictures: list[Picture], findings: Findings) -> tuple[list[Picture], list[Picture]]:
    keys = sorted({picture.fingerprint for picture in pictures})  # the same in any folder
    random.Random(0).shuffle(keys)
    held = set(keys[: min(round(VALIDATION_SHARE * len(keys)), MAX_VALIDATION_IMAGES)])
    if not held:
        reason = "too few images to hold any out, so validation uses the training images"
        findings.add("suspicious", reason, pictures[0].path.parent)
        return pictures, pictures
    train = [picture for picture in pictures if picture.fingerprint not in held]
    return train, [picture for picture in pictures if picture.fingerprint in held]
