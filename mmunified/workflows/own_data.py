"""Points any detection config at a user's data."""

import os
from collections.abc import Sequence
from pathlib import Path

from mmengine.config import Config

from mmunified.data import LabelledData, read_data
from mmunified.data.images import ANY_DEPTH
from mmunified.data.masks import check_mask
from mmunified.data.proposal_files import PROPOSAL_STEPS
from mmunified.engine.coco_metric import COCO_DETECTIONS, detections_for
from mmunified.engine.trained_size import sizes_in_testing
from mmunified.errors import UserError
from mmunified.host.configs import components
from mmunified.host.runner import as_list
from mmunified.unit.folders import detection_tasks
from mmunified.workflows.settings import (
    LOADERS,
    count_epochs,
    innermost_holder,
    limit_workers,
    set_default_length,
)

DATA_VARIABLE = "MMUNIFIED_DATA"


def use_data(
    cfg: Config,
    source: str | Path | None = None,
    classes: Sequence[str] | None = None,
    split_seed: int = 0,
) -> LabelledData:
    """Makes the data sets, classes, metric, limits and run length of ``cfg`` follow the data.

    Args:
        cfg: A config, or the ``_base_`` of the config file that calls this.
        source: A folder or annotation file; by default the variable ``MMUNIFIED_DATA``.
        classes: The classes to use, by name; by default the data's own.
        split_seed: Chooses the validation images if the data has none.
    """
    source = source or os.environ.get(DATA_VARIABLE)
    if not source:
        raise UserError(f"Set {DATA_VARIABLE} to the folder of your labelled images")
    data = read_data(source, classes, split_seed)
    test_split = next((name for name in ("test", "val") if name in data.splits), "all")
    for stage, split in (("train", "train"), ("val", "val"), ("test", test_split)):
        if cfg.get(f"{stage}_dataloader"):
            _replace_dataset(cfg[f"{stage}_dataloader"], data, split, split_seed, stage != "train")
        if cfg.get(f"{stage}_evaluator"):
            metrics = [_own_metric(metric) for metric in as_list(cfg[f"{stage}_evaluator"])]
            cfg[f"{stage}_evaluator"] = metrics if len(metrics) > 1 else metrics[0]
    for name, settings in cfg.model.items():
        for part in components(settings):
            if "num_classes" in part and name not in ("backbone", "rpn_head"):
                part["num_classes"] = len(data.classes)
    for step in components(cfg):  # A stock pipeline must see images as `predict` will.
        if step.get("type") == "LoadImageFromFile" and "imdecode_backend" not in step:
            step.setdefault("color_type", ANY_DEPTH)
    saving = cfg.get("default_hooks", {}).get("checkpoint", {})
    if saving.get("metric", "").startswith("pascal_voc/"):
        del saving["metric"]
    limit_workers(cfg)
    if cfg.get("train_dataloader"):
        _check_masks(cfg.train_dataloader, data)
        _make_room(cfg.model, detections_for(data.most_objects()))
        if cfg.model.get("bbox_head", {}).get("type") == "YOLORHead":
            cfg.default_hooks.setdefault("anchors", {"type": "AnchorFitHook"})
        sizes = {"type": "TrainedSizeHook", "default": sizes_in_testing(cfg)}
        cfg["default_hooks"] = {**cfg.get("default_hooks", {}), "trained_size": sizes}
        default = cfg.pop("default_length", None)
        if default and "max_iters" in cfg.train_cfg:
            count_epochs(cfg, default.epochs)
        if "train" in data.splits:
            set_default_length(cfg, default, len(data.split("train")))
    return data


def _check_masks(loader: dict, data: LabelledData) -> None:
    if not any(step.get("with_mask") for step in components(loader)):
        return
    for split, sample in ((name, s) for name, samples in data.splits.items() for s in samples):
        for one in sample.instance_dicts():
            if split == "train" and "mask" not in one:
                raise UserError(
                    f"This model learns masks, and an object in {sample.path} has none: give COCO "
                    "labels with a segmentation for each object, or choose a model without masks"
                )
            try:
                check_mask(one.get("mask", []), (sample.height, sample.width))
            except ValueError as error:
                raise UserError(f"{sample.path}: {error}. Correct its labels") from error


def _make_room(model: dict, boxes: int) -> None:
    """Raises whatever keeps a model from returning that many boxes, but for fixed queries."""
    if boxes <= COCO_DETECTIONS:
        return
    for task in detection_tasks(model).values():
        own = task["head"].get("test_cfg") or {}
        task["head"]["test_cfg"] = {**own, "max_per_img": max(boxes, own.get("max_per_img") or 0)}
    # mmdet's DETR and Sparse R-CNN would fail on more.
    queries = model.get("num_queries") or (model.get("rpn_head") or {}).get("num_proposals")
    boxes = min(boxes, queries or boxes)
    least = {"max_per_img": boxes, "topk": boxes, "nms_pre": 4 * boxes}
    testing = model.get("test_cfg") or {}
    for stage in components(testing):
        proposes = stage is testing.get("rpn")
        _raise_to(stage, least | {"max_per_img": 2 * boxes} if proposes else least)
    _raise_to(model, {"proposals": 2 * boxes})  # of YOLORMultiPath


def _raise_to(settings: dict, least: dict) -> None:
    for key, value in least.items():
        if 0 < (settings.get(key) or 0) < value:  # To mmdet, -1 is no limit.
            settings[key] = value


def use_proposals(cfg: Config, path: str | Path) -> None:
    """Gives every data set of ``cfg`` a proposal file."""
    for loader in filter(None, map(cfg.get, LOADERS)):
        kinds = {part.get("type"): part for part in components(loader)}
        if kinds.keys().isdisjoint(PROPOSAL_STEPS):
            raise UserError("--proposals is for Fast R-CNN and MultiPath. This model takes none")
        kinds["FolderDataset"]["proposal_file"] = os.path.abspath(path)


def _replace_dataset(
    loader: dict, data: LabelledData, split: str, split_seed: int, test_mode: bool
) -> None:
    holder = innermost_holder(loader)
    pipeline: list = next(
        (part["pipeline"] for part in components(holder["dataset"]) if "pipeline" in part), []
    )
    holder["dataset"] = {
        "type": "FolderDataset",
        "source": str(data.source),
        "split": split,
        "split_seed": split_seed,
        "metainfo": {"classes": data.classes},
        "test_mode": test_mode,
        "pipeline": pipeline,
    }
    for step in components(loader):  # The metric reads the ground truth from the samples.
        if test_mode and step.get("type") == "PackDetInputs":
            keys = step.get("meta_keys", ("img_id", "img_path", "ori_shape", "img_shape"))
            step["meta_keys"] = tuple(dict.fromkeys([*keys, "scale_factor", "instances"]))


def _own_metric(metric: dict) -> dict:
    """The metric without its ties to another data set's files."""
    return {"type": "FastCocoMetric"} if metric["type"] in ("CocoMetric", "VOCMetric") else metric
