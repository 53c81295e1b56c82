"""COCO JSON: the official layout, and the exports of Roboflow, CVAT and Label Studio."""

import json
import re
from pathlib import Path
from typing import Any

from mmunified.data.classes import clean_name
from mmunified.data.files import MAX_JSON_BYTES, read_bytes, with_suffix
from mmunified.data.findings import Findings
from mmunified.data.layout import Folder, group_splits, locate_images, split_named
from mmunified.data.records import Annotations, Box, Entry
from mmunified.errors import UserError

LABEL_FILE = re.compile(r"annotation|coco|instances|^labels$|^result$", re.IGNORECASE)
OTHER_TASKS = re.compile(r"(captions|person_keypoints|stuff|panoptic|image_info|labels)_")


def read_coco(folder: Folder, findings: Findings) -> Annotations | None:
    paths = with_suffix(folder.own, [".json"])
    if any(path.name.startswith("instances_") for path in paths):
        paths = [path for path in paths if not OTHER_TASKS.match(path.name)]
    splits = {path: split_named(path.stem) or folder.split_of(path) for path in paths}
    if {"train", "trainval"} <= set(splits.values()):
        splits = {path: split for path, split in splits.items() if split != "trainval"}
    files = [
        (split, file)
        for path, split in splits.items()
        if (file := _read_file(path, split, folder, findings))
    ]
    if not files:
        return None

    annotations = Annotations("COCO", {})
    for split, group in group_splits(files).items():
        listed_in: dict[Path, Path] = {}
        for entries, names, ids in group:
            for entry in entries:
                if listed_in.setdefault(entry.image, entry.label_file) != entry.label_file:
                    raise UserError(
                        f"{listed_in[entry.image]} and {entry.label_file} both label "
                        f"{entry.image}. Give the file that you mean, or move the other one away."
                    )
            annotations.splits.setdefault(split, []).extend(entries)
            annotations.class_lists.append(names)
            annotations.category_ids.setdefault(split, ids)
    return annotations


def _read_file(
    path: Path, split: str | None, folder: Folder, findings: Findings
) -> tuple[list[Entry], list[str], dict[str, int]] | None:
    """The entries, class names and category ids, or None if the file is some other JSON."""
    named_as_labels = split_named(path.stem) or LABEL_FILE.search(path.stem)
    document = _load(path, expected=folder.own == [path] or bool(named_as_labels))
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        return None
    if "annotations" not in document and "categories" not in document:
        return None
    place, record = "", document
    try:
        place = "categories"
        categories: dict[int | str, tuple[str, Any]] = {}
        for index, record in enumerate(document["categories"]):
            place, key = f"categories[{index}]", plain_id(record["id"])
            name = clean_name(str(record["name"]), f"{path}: {place}")
            if categories.setdefault(key, (name, record.get("supercategory")))[0] != name:
                raise ValueError(f"id {key} is also {categories[key][0]!r}")

        images: dict[int | str, tuple[str, tuple[float, float] | None]] = {}
        for index, record in enumerate(document["images"]):
            place, key = f"images[{index}]", plain_id(record["id"])
            name = str(record.get("file_name") or record.get("coco_url") or record["file_name"])
            size = float(record.get("width") or 0), float(record.get("height") or 0)
            if images.setdefault(key, (name, size if min(size) > 0 else None))[0] != name:
                raise ValueError(f"id {key} is also {images[key][0]!r}")

        boxes: dict[int | str, list[Box]] = {key: [] for key in images}
        used = set()
        place = "annotations"
        for index, record in enumerate(document.get("annotations") or []):
            place = f"annotations[{index}]"
            image_id, category = plain_id(record["image_id"]), plain_id(record["category_id"])
            if category not in categories:
                raise ValueError(f"category_id {category} is not among the categories")
            used.add(category)
            if image_id not in boxes:
                findings.add("dropped", "boxes of an unlisted image", f"{path}: {place}")
            elif box := _box(record, categories[category][0], f": {place}"):
                boxes[image_id].append(box)
            else:
                findings.add("dropped", "annotations with no box or polygon", f"{path}: {place}")
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{path}: {place} has no {error}. Add it, or export again.") from error
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{path}: {place} is not valid COCO: {error}. Correct it, or export again."
        ) from error

    located = locate_images([name for name, _ in images.values()], path, split, folder)
    entries: dict[Path, Entry] = {}
    for (key, (name, frame)), image in zip(images.items(), located, strict=True):
        if image is None:
            findings.add("dropped", "images that were not found", f"{name} in {path}")
        elif image in entries:
            findings.add("changed", "images listed twice, merged", f"{name} in {path}")
            known = {box[:2] for box in entries[image].boxes}
            entries[image].boxes += [box for box in boxes[key] if box[:2] not in known]
        else:
            number = key if isinstance(key, int) else None
            entries[image] = Entry(image, path, boxes[key], frame, image_id=number)
    _refuse_corner_boxes(list(entries.values()), path)
    return list(entries.values()), *_classes(categories, used)


def _load(path: Path, expected: bool) -> Any:
    content = read_bytes(path, MAX_JSON_BYTES)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        if expected or re.search(rb"""["'](images|annotations|categories)["']\s*:""", content):
            raise UserError(
                f"{path} is not valid UTF-8 JSON: {error}. Correct it, or export again."
            ) from error
        return None


def plain_id(value: Any) -> int | str:
    """1, 1.0 and '1' are one id."""
    if type(value) is int:
        return value
    text = str(value).strip()
    return int(text.partition(".")[0]) if re.fullmatch(r"-?(0|[1-9]\d*)(\.0)?", text) else text


def _flag(value: Any) -> bool:
    return bool(value) and str(value).lower() not in ("0", "false")


def _box(record: dict[str, Any], name: str, place: str) -> Box | None:
    mask = record.get("segmentation") or None
    if isinstance(mask, list) and not isinstance(mask[0], list):
        mask = [mask]
    if bbox := record.get("bbox"):
        if not isinstance(bbox, list) or len(bbox) != 4:
            raise ValueError(f"bbox must be [x, y, width, height], not {bbox!r:.60}")
        x, y, width, height = map(float, bbox)
        corners = x, y, x + width, y + height
    elif isinstance(mask, list) and any(mask):
        points = [float(value) for polygon in mask for value in polygon]
        corners = min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])
    else:
        return None
    ignore = _flag(record.get("iscrowd")) or _flag(record.get("ignore"))
    return Box(name, corners, place, ignore, float(record.get("area") or 0), mask)


def _classes(
    categories: dict[int | str, tuple[str, Any]], used: set[int | str]
) -> tuple[list[str], dict[str, int]]:
    # Roboflow adds the project itself as a category, the parent of the real ones.
    parents = {str(parent) for _, parent in categories.values()}
    names = {
        key: name
        for key, (name, parent) in categories.items()
        if key in used or not (name in parents and parent in ("none", None, ""))
    }
    if not all(isinstance(key, int) for key in names):
        return list(dict.fromkeys(names.values())), {}
    ids = {names[key]: int(key) for key in sorted(names, key=int)}
    return list(ids), ids


def _refuse_corner_boxes(entries: list[Entry], path: Path) -> None:
    """Converters often write [x1, y1, x2, y2], which would train on boxes that are too large."""
    overflowing = []
    for entry in entries:
        for box in entry.boxes:
            x1, y1, x2, y2 = box.corners
            width, height = entry.frame or (0, 0)
            if not (x1 < x2 - x1 <= width + 1 and y1 < y2 - y1 <= height + 1):
                return
            if x2 > width + 2 or y2 > height + 2:
                overflowing.append(box)
    if len(overflowing) >= 3:
        raise UserError(
            f"{path}{overflowing[0].place}: the boxes only fit their images as [x1, y1, x2, y2]. "
            "Write them as COCO's [x, y, width, height]."
        )
