"""What the readers produce (`Annotations`), and what is left after checking it (`Sample`)."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

INSTANCE = np.dtype([("bbox", "f8", 4), ("label", "i4"), ("ignore", "?"), ("area", "f8")])
# Images, each with the split that it is in, if any is named.
Members = list[tuple[str | None, Path]]


class Box(NamedTuple):
    """One object as its file gives it. `place` continues the file's name, as in ':3'."""

    name: str
    corners: tuple[float, ...]
    place: str
    ignore: bool = False
    area: float | None = None
    mask: Any = None


@dataclass(slots=True)
class Entry:
    """One image as its label file gives it.

    `frame` is the declared (width, height). With `relative`, coordinates run from 0 to 1.
    """

    image: Path
    label_file: Path
    boxes: list[Box]
    frame: tuple[float, float] | None = None
    relative: bool = False
    image_id: int | None = None


@dataclass
class Annotations:
    """A reader's result. `class_lists` has each list of names in the files, training's first."""

    format: str
    splits: dict[str, list[Entry]]
    class_lists: list[list[str]] = field(default_factory=list)
    category_ids: dict[str, dict[str, int]] = field(default_factory=dict)
    has_names: bool = True


@dataclass(frozen=True, slots=True)
class Sample:
    """One readable image and its valid boxes, in pixels of the upright image.

    `instances` is an `INSTANCE` array and `masks` a pickled list, because a million boxes as
    Python objects take gigabytes, which loader workers would copy. Samples with equal `content`
    are copies of one file; `fingerprint` is a cheaper key that also holds in another folder.
    """

    path: Path
    width: int
    height: int
    instances: np.ndarray
    masks: bytes | None
    image_id: int | None
    content: object
    fingerprint: int

    def instance_dicts(self) -> list[dict[str, Any]]:
        """The boxes as mmdet's `instances`. A label of -1 marks a class that was not asked for."""
        columns = [self.instances[name].tolist() for name in ("bbox", "label", "ignore", "area")]
        masks = pickle.loads(self.masks) if self.masks else [None] * len(self.instances)
        return [
            dict(bbox=bbox, bbox_label=label, ignore_flag=int(ignore), area=area)
            | ({} if mask is None else {"mask": mask})
            for bbox, label, ignore, area, mask in zip(*columns, masks, strict=True)
            if label >= 0
        ]

    def labels(self) -> list[int]:
        """The class of each box that can be learned from."""
        labels = self.instances["label"]
        return labels[(labels >= 0) & ~self.instances["ignore"]].tolist()
