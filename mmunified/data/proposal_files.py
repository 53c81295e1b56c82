"""Reads and writes proposal files. No reader runs code from a file."""

import json
import pickle
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pycocotools.mask

from mmunified.data.coco import plain_id
from mmunified.data.files import MAX_JSON_BYTES, check_size, read_bytes, walk
from mmunified.data.masks import check_mask
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_pickle
from mmunified.ops.boxes import to_xywh
from mmunified.ops.masks import run_lengths

MAX_FILE_BYTES = 16 * 1024**3
PICKLE_SUFFIXES = (".pkl", ".pickle")
PROPOSAL_STEPS = ("WithProposals", "LoadProposals")  # A pipeline with one of these takes them.


class Proposals(TypedDict, total=False):
    """One image's, best first: x1, y1, x2, y2 in its own pixels, and COCO's masks if it has any."""

    bboxes: np.ndarray
    scores: np.ndarray
    masks: list


@dataclass
class ProposalFile:
    """A file's entries, which it lists in one of three ways."""

    path: Path
    by_name: dict[str, Proposals] = field(default_factory=dict)
    by_id: dict[int | str, Proposals] = field(default_factory=dict)
    in_order: list[Proposals] = field(default_factory=list)


def checked_proposals(boxes: Any, scores: Any = None, masks: list | None = None) -> Proposals:
    """Boxes, (R, 4) or with scores (R, 5), sorted by score. Raises ValueError for bad ones."""
    boxes = np.asarray(boxes, np.float32)
    boxes = boxes if boxes.size else np.zeros((0, 4), np.float32)
    if boxes.ndim != 2 or boxes.shape[1] not in (4, 5):
        raise ValueError(f"boxes must have the shape (R, 4), not {boxes.shape}")
    scores = boxes[:, 4:].sum(1) if scores is None else np.asarray(scores, np.float32).ravel()
    if {len(scores), len(boxes if masks is None else masks)} != {len(boxes)}:
        raise ValueError("there must be as many scores and masks as boxes")
    boxes = boxes[:, :4]
    fine = np.isfinite(boxes).all(1) & np.isfinite(scores) & (boxes[:, 2:] >= boxes[:, :2]).all(1)
    if not fine.all():
        raise ValueError(f"box {boxes[~fine][0].tolist()} is not x1, y1, x2, y2 with a score")
    for mask in masks or ():
        check_mask(mask)
    order = np.argsort(-scores, kind="stable")
    found = Proposals(bboxes=boxes[order], scores=scores[order])
    return found if masks is None else {**found, "masks": [masks[row] for row in order]}


def read_proposals(path: Path) -> ProposalFile:
    """Reads mmdet's pickle, COCO-style JSON, a ``.mat`` file, or a folder with one per image."""
    readers = {
        ".json": _read_json,
        ".mat": _read_cells,
        **dict.fromkeys(PICKLE_SUFFIXES, _read_pkl),
    }
    reader = _read_folder if path.is_dir() else readers.get(path.suffix.lower())
    if not reader:
        raise UserError(
            f"{path} is not a proposal file: give .pkl, .json, .mat or a folder of .mat"
        )
    try:
        return reader(path)
    except UserError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} does not hold proposals: {cause}. Write it again") from error


class _InstanceData:
    """Takes the fields of MMEngine's class of this name, and does nothing."""


def _read_pkl(path: Path) -> ProposalFile:
    stand_ins = {"mmengine.structures.instance_data.InstanceData": _InstanceData}
    content = read_pickle(read_bytes(path, MAX_FILE_BYTES), path, stand_ins)
    if isinstance(content, list):  # mmdet 2
        return ProposalFile(path, in_order=[checked_proposals(boxes) for boxes in content])
    entries = {}
    for name, entry in content.items():
        fields = vars(entry) if isinstance(entry, _InstanceData) else entry
        parts = fields["bboxes"], fields.get("scores"), fields.get("masks")
        entries[str(name)] = checked_proposals(*parts)
    return ProposalFile(path, entries)


def _read_json(path: Path) -> ProposalFile:
    """A list of COCO results, or an annotation file, which also names its images."""
    try:
        content = json.loads(read_bytes(path, MAX_JSON_BYTES))
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    records = defaultdict(list)
    for record in content if isinstance(content, list) else content["annotations"]:
        records[plain_id(record["image_id"])].append(record)
    if isinstance(content, list):
        return ProposalFile(path, by_id={key: _of_records(own) for key, own in records.items()})
    names = {str(image["file_name"]): plain_id(image["id"]) for image in content["images"]}
    return ProposalFile(path, {name: _of_records(records[key]) for name, key in names.items()})


def _of_records(records: list[dict]) -> Proposals:
    masks = [record.get("segmentation") for record in records]
    sides = [record.get("bbox") or _box_of(record["segmentation"]) for record in records]
    boxes = np.array(sides, np.float32).reshape(len(records), 4)
    boxes[:, 2:] += boxes[:, :2]
    scores = [record.get("score", 0) for record in records]
    return checked_proposals(boxes, scores, masks if all(masks) else None)


def _box_of(mask: Any) -> list[float]:
    check_mask(mask)
    if isinstance(mask, list):
        points = np.concatenate(mask).reshape(-1, 2)
        return [*points.min(0), *np.ptp(points, axis=0)]
    return pycocotools.mask.toBbox(run_lengths(mask, *mask["size"])).tolist()


def _load_mat(path: Path) -> dict:
    import scipy.io

    check_size(path, MAX_FILE_BYTES)
    try:
        return scipy.io.loadmat(path, variable_names=("boxes", "images"))
    except Exception as error:  # Damage surfaces as almost any exception.
        raise UserError(f"Cannot read {path}: {error}. Save it in MATLAB with -v7") from error


def _read_cells(path: Path) -> ProposalFile:
    """Selective search for a whole split: y1, x1, y2, x2, counted from 1."""
    content = _load_mat(path)
    if content["boxes"].dtype != object:
        return ProposalFile(path, dict([_of_one_image(path, content)]))
    entries = [
        checked_proposals(cell[:, [1, 0, 3, 2]] - 1.0 if cell.size else cell)
        for cell in content["boxes"].ravel()
    ]
    if "images" not in content:
        return ProposalFile(path, in_order=entries)
    names = [str(cell.item()) for cell in content["images"].ravel()]
    return ProposalFile(path, dict(zip(names, entries, strict=True)))


def _of_one_image(path: Path, content: dict) -> tuple[str, Proposals]:
    """x1, y1, x2, y2: from 0 in the demo's IMAGE_boxes.mat, and from 1 in IMAGE.mat."""
    name = path.stem.removesuffix("_boxes")
    return name, checked_proposals(content["boxes"] - float(name == path.stem))


def _read_folder(path: Path) -> ProposalFile:
    files = map(Path, walk(path, (".mat",)))
    return ProposalFile(path, dict(_of_one_image(file, _load_mat(file)) for file in files))


def proposal_file_content(suffix: str, entries: Mapping[str, Proposals]) -> bytes:
    """mmdet's pickle, or a COCO annotation file with one class."""
    if suffix.lower() in PICKLE_SUFFIXES:
        return pickle.dumps(dict(entries), protocol=4)
    records: list[dict] = []
    for image, found in enumerate(entries.values(), start=1):
        boxes = to_xywh(found["bboxes"]).round(3).tolist()
        for row, (box, score) in enumerate(zip(boxes, found["scores"].tolist(), strict=True)):
            mask = {"segmentation": found["masks"][row]} if "masks" in found else {}
            ids = {"id": len(records) + 1, "image_id": image, "category_id": 1}
            records.append({**ids, "bbox": box, "score": score, **mask})
    images = [{"id": image, "file_name": name} for image, name in enumerate(entries, start=1)]
    document = {"images": images, "categories": [{"id": 1, "name": "object"}]}
    return json.dumps({**document, "annotations": records}).encode()
