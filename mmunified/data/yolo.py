"""YOLO text labels, with a data.yaml, Darknet's lists, or folder names alone."""

import os
import re
from functools import cache
from pathlib import Path

from mmunified.data.classes import MAX_CLASSES, clean_name
from mmunified.data.files import read_lines, with_suffix
from mmunified.data.findings import Findings
from mmunified.data.layout import (
    IMAGE_FOLDERS,
    SPLIT_WORDS,
    Folder,
    group_splits,
    pair_labels,
)
from mmunified.data.records import Annotations, Box, Entry, Members
from mmunified.data.yolo_index import read_index
from mmunified.errors import UserError

NAMES_SUFFIXES = (".names", ".labels")
NAMES_FILES = ("classes.txt", "_classes.txt", "labels.txt", "names.txt", "predefined_classes.txt")
# Boxes may reach over the edge. Anything further out is in pixels or per cent.
MAX_RELATIVE = 1.5


def read_yolo(folder: Folder, findings: Findings) -> Annotations | None:
    members, declared, has_keypoints = read_index(folder, findings)
    images = list(dict.fromkeys(image for _, image in members)) or folder.images
    texts = with_suffix(folder.nearby + _beside(images, folder), [".txt", *NAMES_SUFFIXES])
    texts = list(dict.fromkeys(texts))
    names_files = [path for path in texts if _holds_names(path)]
    label_files = [path for path in texts if not _holds_names(path)]
    label_of = _pair(label_files, list(dict.fromkeys(images + folder.images)), findings)
    if not label_of and not declared:
        return None
    if members:
        for image in sorted(label_of.keys() - set(images)):
            findings.add("dropped", "labelled images that no split lists", image)
    else:
        members = _by_folder(images, label_of, folder, findings)

    @cache
    def names_for(label_folder: Path) -> list[str] | None:
        # LabelImg leaves a classes.txt in every folder, each in its own order.
        if declared or not names_files:
            return declared
        nearest = max(
            names_files,
            key=lambda path: (
                len(os.path.commonprefix([path.parent.parts, label_folder.parts])),
                -len(path.parts),
            ),
        )
        if not (lines := read_lines(nearest)):
            raise UserError(f"{nearest} is empty. Write one class name on each line.")
        return [clean_name(line, f"{nearest}:{number}") for number, line in lines]

    annotations = Annotations("YOLO", {}, has_names=bool(declared or names_files))
    class_lists: dict[int, list[str]] = {}
    for split, group in group_splits(members).items():
        entries = annotations.splits[split] = []
        for image in group:
            boxes = []
            if path := label_of.get(image):
                names = names_for(path.parent)
                if names:
                    class_lists[id(names)] = names
                boxes = [
                    _box(line, path, number, names, has_keypoints)
                    for number, line in read_lines(path)
                    if not line.startswith("#")
                ]
            else:
                findings.add("suspicious", "images with no label file, kept as background", image)
            entries.append(Entry(image, path or image, boxes, relative=True))
    annotations.class_lists = list(class_lists.values())
    if not annotations.has_names:
        boxes = [box for group in annotations.splits.values() for e in group for box in e.boxes]
        count = max((int(box.name) + 1 for box in boxes), default=0)
        annotations.class_lists = [[str(index) for index in range(count)]]
        findings.add("suspicious", "no data.yaml or classes.txt, so no class names", folder.root)
    return annotations


def _pair(labels: list[Path], images: list[Path], findings: Findings) -> dict[Path, Path]:
    """The label file of each image that has one."""
    # A converted data set keeps its original text files, so those in labels/ come first.
    pairs = pair_labels(sorted(labels, key=lambda label: "labels" not in label.parts), images)
    label_of: dict[Path, Path] = {}
    for label, paired in pairs.items():
        for image in paired:
            first = label_of.setdefault(image, label)
            if first != label and ("labels" in first.parts) == ("labels" in label.parts):
                raise UserError(f"{first} and {label} both label {image}. Remove one of them.")
            if first != label:
                findings.add("suspicious", "second label files of an image, not read", label)
    label_folders = {label.parent for label in label_of.values()}
    for label, paired in pairs.items():
        is_label = label.stem.lower() not in SPLIT_WORDS and "readme" not in label.name.lower()
        if not paired and is_label and label.parent in label_folders:
            findings.add("dropped", "label files whose image was not found", label)
    return label_of


def _by_folder(
    images: list[Path], label_of: dict[Path, Path], folder: Folder, findings: Findings
) -> Members:
    members: Members = []
    labelled_folders = {image.parent for image in label_of}
    for image in images:
        if image.parent in labelled_folders:
            split = folder.split_of(image) or folder.split_of(label_of.get(image, image))
            members.append((split, image))
        else:
            findings.add("dropped", "images in a folder with no labels", image)
    return members


def _box(line: str, path: Path, number: int, names: list[str] | None, has_keypoints: bool) -> Box:
    fields = [field.strip("\"',") for field in re.split(r"[\s;]+", line.partition("#")[0])]
    fields = [field for field in fields if field]
    # Between spaces a comma is a decimal mark; without spaces it is the separator.
    fields = fields[0].split(",") if len(fields) == 1 else fields
    try:
        index, *values = [float(field.strip("\"'").replace(",", ".")) for field in fields]
    except ValueError:
        index, values = 0, []
    # A sixth number is a confidence or a track.
    values = values[:4] if has_keypoints or len(values) == 5 else values
    if len(values) < 4 or len(values) % 2:
        raise UserError(
            f"{path}:{number}: expected the numbers 'class x_centre y_centre width height', "
            f"not {line!r:.80}."
        )
    count = MAX_CLASSES if names is None else len(names)
    if not (index.is_integer() and 0 <= index < count):
        raise UserError(
            f"{path}:{number}: class {index:g} is outside 0 to {count - 1}. "
            "Count classes from 0, and list each one in data.yaml or classes.txt."
        )
    if not all(abs(value) <= MAX_RELATIVE for value in values):
        raise UserError(
            f"{path}:{number}: {line!r:.80} has coordinates outside 0 to 1. "
            "If they are pixels, divide them by the image's width and height."
        )
    name = names[int(index)] if names else str(int(index))
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return Box(name, (min(xs), min(ys), max(xs), max(ys)), f":{number}", mask=[values])
    x, y, width, height = values
    return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), f":{number}")


def _holds_names(path: Path) -> bool:
    return path.suffix.lower() in NAMES_SUFFIXES or path.name.lower() in NAMES_FILES


def _beside(images: list[Path], folder: Folder) -> list[Path]:
    """Files that may label those images that lie outside the folder."""
    found = []
    for parent in sorted({image.parent for image in images} - {i.parent for i in folder.images}):
        found += folder.files.under(parent, recursive=False)
        parts = list(parent.parts)
        if places := [index for index, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS]:
            parts[places[-1]] = "labels"
            found += folder.files.under(Path(*parts), recursive=False)
    return found
