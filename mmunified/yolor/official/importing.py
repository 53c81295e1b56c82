"""From an official file, with its ``.cfg`` and class names, to our model's state."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from mmdet.datasets import CocoDataset
from torch import Tensor

from mmunified.data.classes import clean_name
from mmunified.data.files import read_lines
from mmunified.errors import UserError
from mmunified.yolor.official.architectures import Architecture, identify
from mmunified.yolor.official.darknet_cfg import read_anchors
from mmunified.yolor.official.reading import OfficialFile, read_official
from mmunified.yolor.priors import FIRST_CLASS
from mmunified.yolor.variants import ANCHORS


@dataclass(frozen=True)
class ImportedModel:
    """An official model in our terms.

    Attributes:
        used: The number of the file's tensors that are in ``state_dict``.
        ignored: The number of the others, by what they are.
        assumptions: What the files did not tell, as sentences for the user.
    """

    architecture: Architecture
    state_dict: dict[str, Tensor]
    classes: tuple[str, ...]
    used: int
    ignored: dict[str, int]
    assumptions: list[str]


def import_official(
    source: Path, cfg: Path | None = None, names: Path | None = None
) -> ImportedModel:
    """``cfg`` is a darknet ``.cfg``, and ``names`` a file of one class name per line."""
    file = read_official(source)
    architecture = identify(file.weights, source)
    assumptions = []

    if cfg and architecture.form == "paper":
        raise UserError(f"{source} is a paper-branch file, which has its anchors: leave out --cfg.")
    anchors = torch.tensor(read_anchors(cfg, architecture)) if cfg else file.anchors
    if anchors is None:
        anchors = torch.tensor(ANCHORS[architecture.levels], dtype=torch.float32)
        assumptions.append(
            "The published anchors and SiLU are assumed. If the model was trained with a changed "
            ".cfg, give it with --cfg."
        )
    per_anchor, left_over = divmod(architecture.outputs, anchors.shape[1])
    count = per_anchor - FIRST_CLASS
    if left_over or count < 1:
        raise UserError(
            f"{source} has {architecture.outputs} outputs per cell, which do not fit "
            f"{anchors.shape[1]} anchors. Give the .cfg that it was trained with, with --cfg."
        )

    classes = _given_classes(file, source, names, count)
    if classes is None:
        coco = CocoDataset.METAINFO["classes"]
        is_coco = count == len(coco)
        classes = coco if is_coco else tuple(f"class_{index}" for index in range(count))
        guess = "taken to be COCO's" if is_coco else "numbered"
        assumptions.append(f"The {count} classes are {guess}. Name them with --names.")
    return ImportedModel(
        architecture,
        architecture.state_dict(file.weights, anchors),
        classes,
        len(file.weights) + (file.anchors is not None),
        dict(file.ignored),
        assumptions,
    )


def _given_classes(
    file: OfficialFile, source: Path, names: Path | None, count: int
) -> tuple[str, ...] | None:
    given = [line for _, line in read_lines(names)] if names else file.names
    if given is None:
        return None
    origin = str(names or source)
    classes = tuple(clean_name(name, origin) for name in given)
    remedy = "Give --names a file with one name per line, in the order of training."
    if len(classes) != count:
        raise UserError(
            f"{origin} names {len(classes)} classes, and the weights have {count}. {remedy}"
        )
    name, uses = Counter(classes).most_common(1)[0]
    if uses > 1:
        raise UserError(f"{origin} names {uses} classes {name!r}. {remedy}")
    return classes
