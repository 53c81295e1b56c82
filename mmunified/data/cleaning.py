"""Checking entries against their image files, which turns them into samples."""

import hashlib
import math
import pickle
from collections import Counter
from pathlib import Path

import numpy as np

from mmunified.data.findings import Action, Findings
from mmunified.data.frames import fit_frames
from mmunified.data.inspection import ImageFacts, inspect_images
from mmunified.data.records import INSTANCE, Entry, Sample
from mmunified.errors import UserError


def clean(
    splits: dict[str, list[Entry]], names: dict[str, int], findings: Findings
) -> dict[str, list[Sample]]:
    """The usable samples of each split, whose labels index `names`."""
    facts = inspect_images((e.image for entries in splits.values() for e in entries), findings)
    contents = _contents(facts)

    readable = [entry for entries in splits.values() for entry in entries if entry.image in facts]
    # Lists can put one entry in several splits, or twice in one.
    readable = list({id(entry): entry for entry in readable}.values())
    _refuse_relative_boxes(readable)
    samples = {
        id(entry): _sample(entry, facts[entry.image], contents[entry.image], names, findings)
        for entry in fit_frames(readable, facts, findings)
    }
    return {
        split: list({e.image: samples[id(e)] for e in entries if id(e) in samples}.values())
        for split, entries in splits.items()
    }


def _contents(facts: dict[Path, ImageFacts]) -> dict[Path, object]:
    """A key that only copies share. Just the files whose checksums collide are read in full."""
    uses = Counter(fact.checksum for fact in facts.values())
    return {
        path: hashlib.sha256(path.read_bytes()).digest() if uses[fact.checksum] > 1 else path
        for path, fact in facts.items()
    }


def _refuse_relative_boxes(entries: list[Entry]) -> None:
    boxes = ((entry, box) for entry in entries if not entry.relative for box in entry.boxes)
    first = next(boxes, None)
    if first and max(first[1].corners) <= 2 and all(max(box.corners) <= 2 for _, box in boxes):
        raise UserError(
            f"{first[0].label_file}{first[1].place}: every box lies within 2 pixels of the corner. "
            "Multiply coordinates from 0 to 1 by the image's width and height."
        )


def _sample(
    entry: Entry, image: ImageFacts, content: object, names: dict[str, int], findings: Findings
) -> Sample:
    width, height = float(image.width), float(image.height)
    rows, masks, seen = [], [], set()
    for box in entry.boxes:
        x1, y1, x2, y2 = box.corners
        notes: list[tuple[Action, str]] = []
        if not math.isfinite(x1 + y1 + x2 + y2):
            raise UserError(f"{entry.label_file}{box.place}: a coordinate is not a finite number.")
        if x1 > x2 or y1 > y2:
            (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
            notes.append(("changed", "boxes of negative size, corners swapped"))
        has_size = x1 < x2 and y1 < y2
        if x1 < 0 or y1 < 0 or x2 > width or y2 > height:
            if max(-x1, -y1, x2 - width, y2 - height) > 1:
                notes.append(("changed", "boxes over the image's edge, clipped"))
            x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
        if x1 < x2 and y1 < y2:
            if (box.name, x1, y1, x2, y2) in seen:
                notes.append(("suspicious", "boxes given twice"))
            seen.add((box.name, x1, y1, x2, y2))
            area = box.area if box.area and 0 < box.area < math.inf else (x2 - x1) * (y2 - y1)
            rows.append(((x1, y1, x2, y2), names[box.name], box.ignore, area))
            masks.append(box.mask)
        else:
            notes = [("dropped", "boxes outside the image" if has_size else "boxes of zero size")]
        for action, reason in notes:
            findings.add(action, reason, f"{entry.label_file}{box.place}")
    packed = pickle.dumps(masks) if any(mask is not None for mask in masks) else None
    instances = np.array(rows, INSTANCE)
    return Sample(
        entry.image,
        image.width,
        image.height,
        instances,
        packed,
        entry.image_id,
        content,
        image.checksum,
    )
