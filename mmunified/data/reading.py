"""`read_data`: from a folder or annotation file to checked, split and labelled samples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmunified.data.classes import MAX_CLASSES, match_classes, own_classes
from mmunified.data.cleaning import clean
from mmunified.data.coco import read_coco
from mmunified.data.files import Files, Readings, with_suffix
from mmunified.data.findings import Findings
from mmunified.data.images import IMAGE_SUFFIXES
from mmunified.data.labelled import LabelledData
from mmunified.data.layout import Folder
from mmunified.data.records import Annotations, Sample
from mmunified.data.splitting import hold_out, separate
from mmunified.data.voc import read_voc
from mmunified.data.yolo import NAMES_SUFFIXES, read_yolo
from mmunified.data.yolo_index import YAML_SUFFIXES
from mmunified.errors import UserError

READERS = {".json": read_coco, ".xml": read_voc, ".txt": read_yolo}
FILE_READERS = {
    ".json": read_coco,
    ".xml": read_voc,
    **dict.fromkeys((*YAML_SUFFIXES, ".data"), read_yolo),
}
SUFFIXES = frozenset((*IMAGE_SUFFIXES, *READERS, *FILE_READERS, *NAMES_SUFFIXES))


@dataclass
class _Reading:
    """The slow part of reading. `data` has every spelling as a class, and no held-out split."""

    data: LabelledData
    counts: Counter[str]
    class_lists: list[list[str]]
    has_names: bool


def read_data(
    source: Path | str, classes: Sequence[str] | None = None, seed: int = 0
) -> LabelledData:
    """Read and check a COCO, Pascal VOC or YOLO data set in place.

    Args:
        source: A folder, a COCO JSON file or a YOLO data.yaml.
        classes: The classes to map the labels to, by name. By default, the data's own.
        seed: Chooses the validation images if the data has none.
    """
    reading = _readings(source, "Give a data folder or an annotation file.")
    data = replace(reading.data, findings=reading.data.findings.copy())
    # Before classes are chosen, so that every choice of them gets the same split.
    if "train" in data.splits and "val" not in data.splits:
        data = _with_validation(data, seed)
    data = _with_classes(data, reading, classes)
    _note_unlearnable_classes(data)
    return data


def _read(source: Path, files: Files) -> _Reading:
    if not source.is_dir() and source.suffix.lower() not in FILE_READERS:
        raise UserError(
            f"{source} is not a COCO .json or a YOLO .yaml file. Give the data's folder, unpacked."
        )
    folder = Folder.around(source, files)
    annotations, findings = _annotations(source, folder)
    counts = Counter(
        box.name for group in annotations.splits.values() for entry in group for box in entry.boxes
    )
    listed = [name for names in annotations.class_lists for name in names]
    labels = {name: label for label, name in enumerate(dict.fromkeys([*listed, *counts]))}
    if len(labels) > MAX_CLASSES:
        raise UserError(f"{source} is over the limit of {MAX_CLASSES:,} classes. Merge some.")
    as_read = clean(annotations.splits, labels, findings)
    splits = separate(as_read, findings)
    if not splits:
        problem = "no usable boxes" if any(as_read.values()) else "no usable images"
        message = f"{source} has {annotations.format} labels but {problem}. Add or correct them."
        raise UserError("\n".join([message, *findings.lines()]))

    # Where an image is in several splits, the first one's labels stand.
    everything: dict[Path, Sample] = {}
    for name, samples in as_read.items():
        everything |= {s.path: s for s in samples if name in splits and s.path not in everything}
    category_ids = {
        split: {labels[name]: number for name, number in ids.items()}
        for split, ids in annotations.category_ids.items()
    }
    data = LabelledData(
        source,
        folder.root,
        annotations.format,
        tuple(labels),
        splits,
        list(everything.values()),
        findings,
        category_ids,
    )
    return _Reading(data, counts, annotations.class_lists, annotations.has_names)


_readings = Readings(_read, SUFFIXES)


def _annotations(source: Path, folder: Folder) -> tuple[Annotations, Findings]:
    """Read the first format that is there, unless a later one labels far more images."""
    stems = {image.stem for image in folder.images}
    per_image = {
        suffix: [path for path in with_suffix(folder.own, [suffix]) if path.stem in stems]
        for suffix in (".xml", ".txt")
    }
    readers = list(READERS.values()) if source.is_dir() else [FILE_READERS[source.suffix.lower()]]
    best, most = None, -1
    for reader in readers:
        labels = next((paths for s, paths in per_image.items() if READERS[s] is reader), [])
        if best and len(labels) <= 1.5 * most:
            if labels:
                best[1].add("suspicious", "labels in another format, not read", labels[0].parent)
            continue
        findings = Findings()
        if annotations := reader(folder, findings):
            if best:
                findings.add("suspicious", "labels in another format, not read", best[0].format)
            best = annotations, findings
            most = len({entry.image for group in annotations.splits.values() for entry in group})
    if best:
        return best
    images = len(with_suffix(folder.own, IMAGE_SUFFIXES))
    raise UserError(
        f"Found {f'{images:,} images but ' if images else ''}no labels in {source}. Give the "
        "folder that holds both images and labels: a COCO .json file (with 'images', 'annotations' "
        "and 'categories'), or for each image a Pascal VOC .xml or YOLO .txt file of the same name."
    )


def _with_validation(data: LabelledData, seed: int) -> LabelledData:
    train, val = hold_out(data.splits["train"], seed)
    if not val:
        reason = "too few images to hold any out, so validation uses the training images"
        data.findings.add("suspicious", reason, data.source)
    rest = {name: samples for name, samples in data.splits.items() if name != "train"}
    return replace(
        data,
        splits={"train": train, "val": val or train, **rest},
        held_out_seed=seed if val else None,
    )


def _with_classes(
    data: LabelledData, reading: _Reading, wanted: Sequence[str] | None
) -> LabelledData:
    names = data.classes
    if wanted is None:
        classes = own_classes(reading.class_lists, reading.counts)
    else:
        # `classes=('cat')` is a common slip for one class.
        classes = (wanted,) if isinstance(wanted, str) else tuple(map(str, wanted))
    if reading.has_names or set(names) & set(classes):
        labels = match_classes(names, classes, reading.counts, data.findings)
    elif len(names) <= len(classes):
        labels = list(range(len(names)))
    else:
        raise UserError(
            f"{data.source} numbers {len(names)} classes, but {len(classes)} were asked for. "
            "Add a classes.txt with one name on each line."
        )
    if classes == names:
        return data

    lookup = np.array(labels, np.int32)

    def relabel(sample: Sample) -> Sample:
        instances = sample.instances.copy()
        instances["label"] = lookup[instances["label"]]
        return replace(sample, instances=instances)

    groups = [data.everything, *data.splits.values()]
    distinct = {id(sample): sample for samples in groups for sample in samples}
    relabelled = {key: relabel(sample) for key, sample in distinct.items()}
    everything, *splits = [[relabelled[id(sample)] for sample in samples] for samples in groups]
    matched = set(labels)
    return replace(
        data,
        classes=classes,
        splits=dict(zip(data.splits, splits, strict=True)),
        everything=everything,
        file_category_ids={
            split: {labels[label]: number for label, number in ids.items()}
            for split, ids in data.file_category_ids.items()
        },
        absent_classes=tuple(name for label, name in enumerate(classes) if label not in matched),
        unused_names=tuple(
            name
            for name, label in zip(names, labels, strict=True)
            if label < 0 < reading.counts[name]
        ),
    )


def _note_unlearnable_classes(data: LabelledData) -> None:
    if "train" in data.splits:
        learnable = {label for sample in data.splits["train"] for label in sample.labels()}
        for label, name in enumerate(data.classes):
            if label not in learnable:
                data.findings.add("suspicious", "classes with no training boxes", repr(name))
