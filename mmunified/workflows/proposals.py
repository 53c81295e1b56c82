"""`mmunified proposals`: writes a proposal file, and scores it."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from mmdet.utils import get_test_pipeline_cfg
from tqdm import tqdm

from mmunified.data import LabelledData, read_data
from mmunified.data.files import walk
from mmunified.data.images import find_images, read_image
from mmunified.data.proposal_files import (
    PICKLE_SUFFIXES,
    Proposals,
    checked_proposals,
    proposal_file_content,
    read_proposals,
)
from mmunified.data.proposal_matching import (
    SPLIT,
    Named,
    entry_names,
    match_proposals,
    proposals_of_split,
)
from mmunified.deploy import Predictor
from mmunified.deploy.stored import StoredModel
from mmunified.engine.coco_metric import headlines
from mmunified.engine.saving import replacing
from mmunified.errors import UserError
from mmunified.host.configs import components
from mmunified.ops.boxes import best_after_nms
from mmunified.rcnn.proposal_scores import proposal_scores
from mmunified.rcnn.selective_search import selective_search
from mmunified.workflows.evaluate import evaluate

_COUNTS = (10, 30, 100, 300, 1000, 2000)
_SAME_BOX = {"type": "nms", "iou_threshold": 0.9}  # A detector can give a box once for each class.
_LOWEST_SCORE = 1e-4
_MOST_WITH_MASKS = 400  # Each mask takes a pass over the whole image.


def proposals(
    source: str | Path,
    data: str | Path,
    out: str | Path | None = None,
    split: str = "all",
    limit: int = 2000,
    detector: str | Path | None = None,
) -> dict:
    """Under ``scores``, a row for each number of proposals, if the data has labels.

    Args:
        source: "selective-search", a checkpoint, or a proposal file.
        data: Labelled data, or only images.
        out: A ``.pkl`` or ``.json`` file, which must not exist.
        limit: The most proposals for an image.
        detector: A Fast R-CNN or MultiPath checkpoint, to add its AP on the test split to each row.
    """
    _check_output(out, source)
    unlimited = _without_proposal_limit(detector) if detector else {}
    images, labelled = _images(Path(data), split)
    instances = [sample.instance_dicts() for sample in labelled.split(split)] if labelled else []
    found = [_first(one, limit) for one in _propose(source, images, limit, labelled, split)]
    names = entry_names([image.path.absolute() for image in images])
    entries = dict(zip(names, found, strict=True))
    result: dict = {"images": len(found), "proposals": sum(len(one["bboxes"]) for one in found)}
    if out:
        with replacing(Path(out)) as partial:
            partial.write_bytes(proposal_file_content(Path(out).suffix, entries))
        result["file"] = str(out)
    most = max(len(one["bboxes"]) for one in found)
    counts = (
        [*(count for count in _COUNTS if count < most), most] if any(instances) and most else []
    )
    rows = [{"proposals": count, **proposal_scores(instances, found, count)} for count in counts]
    if detector:
        for count, row in zip(counts, rows, strict=True):
            best = {name: _first(one, count) for name, one in entries.items()}
            row |= _detector_scores(
                detector, data, None if split == "all" else split, best, unlimited
            )
    return {**result, "scores": rows}


def _is_checkpoint(source: str | Path) -> bool:
    return Path(source).suffix.lower() in (".pth", ".pt")


def _check_output(out: str | Path | None, source: str | Path) -> None:
    if out is None:
        if source == "selective-search" or _is_checkpoint(source):
            raise UserError("Give --out, the .pkl or .json file to write")
    elif Path(out).suffix.lower() not in (*PICKLE_SUFFIXES, ".json"):
        raise UserError(f"{out} must end in .pkl or .json")
    elif os.path.lexists(out):
        raise UserError(f"{out} exists. Remove it, or choose another --out")


def _images(data: Path, split: str) -> tuple[list[Named], LabelledData | None]:
    """The images, and their data set if they have labels."""
    try:
        labelled = read_data(data)
    except UserError:
        has_labels = data.is_dir() and any(walk(data, (".json", ".xml", ".txt")))
        if has_labels or not (paths := find_images(data)):
            raise
        return [Named(path) for path in paths], None
    return [Named(s.path, s.image_id) for s in labelled.split(split)], labelled


def _first(found: Proposals, count: int) -> Proposals:
    return {key: values[:count] for key, values in found.items()}  # type: ignore[index,return-value]


def _propose(
    source: str | Path,
    images: Sequence[Named],
    limit: int,
    labelled: LabelledData | None,
    split: str,
) -> Iterable[Proposals]:
    paths = [image.path for image in images]
    if source == "selective-search":
        found = _searched(paths)
    elif _is_checkpoint(source):
        found = _detected(source, paths, limit)
    elif labelled and os.path.exists(str(source).replace(SPLIT, split)):
        return proposals_of_split(source, labelled, split, is_own_file=True)
    elif os.path.exists(source):
        return match_proposals(read_proposals(Path(source)), images)
    else:
        raise UserError(f"{source} is not selective-search, a checkpoint or a proposal file")
    return tqdm(found, "propose", len(paths), unit="image", disable=None)


def _searched(paths: list[Path]) -> Iterator[Proposals]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        yield from pool.map(lambda path: selective_search(read_image(path)), paths)


def _detected(checkpoint: str | Path, paths: list[Path], limit: int) -> Iterator[Proposals]:
    """A model's detections, with its limits lifted and its classes forgotten."""
    stored = StoredModel.read(checkpoint)
    if any("mask_head" in part for part in components(stored.cfg.model)):
        limit = min(limit, _MOST_WITH_MASKS)
    for settings in components(stored.cfg.model.get("test_cfg")):
        if "score_thr" in settings:
            settings.update(score_thr=_LOWEST_SCORE, max_per_img=limit)
    for result in Predictor(stored).stream(paths, score=0, batch_size=1):
        found = result["detections"]
        boxes = torch.tensor([one["box"] for one in found]).reshape(-1, 4)
        scores = torch.tensor([one["score"] for one in found]).reshape(-1, 1)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1, keepdim=True)
        rows = best_after_nms(boxes, scores * has_area, 0, _SAME_BOX, limit)[0].tolist()
        masks = [found[row]["mask"] for row in rows] if all("mask" in d for d in found) else None
        yield checked_proposals(np.asarray(boxes[rows]), np.asarray(scores[rows]), masks)


def _without_proposal_limit(checkpoint: str | Path) -> dict:
    """The options with which a detector uses all the proposals that it is given."""
    return {
        f"test_dataloader.dataset.pipeline.{index}.{key}": None
        for index, step in enumerate(get_test_pipeline_cfg(StoredModel.read(checkpoint).cfg))
        for key in {"max_proposals", "num_max_proposals"} & step.keys()
    }


def _detector_scores(
    checkpoint: str | Path,
    data: str | Path,
    split: str | None,
    entries: dict[str, Proposals],
    options: dict,
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "proposals.pkl")
        file.write_bytes(proposal_file_content(file.suffix, entries))
        scored = evaluate(checkpoint, data, split, cfg_options=options, out=folder, proposals=file)
    return {f"detector_{name}": value for name, value in headlines(scored["metrics"]).items()}
