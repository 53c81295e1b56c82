"""Points any detection config at a user's data."""

import os
from collections.abc import Sequence
from pathlib import Path

from mmengine.config import Config

from mmunified.data import LabelledData, read_data
from mmunified.data.proposal_files import PROPOSAL_STEPS
from mmunified.errors import UserError
from mmunified.workflows.settings import (
    LOADERS,
    as_list,
    components,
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
    """Makes the data sets, classes, metric, anchors and run length of ``cfg`` follow the data.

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
    saving = cfg.get("default_hooks", {}).get("checkpoint", {})
    if saving.get("metric", "").startswith("pascal_voc/"):
        del saving["metric"]
    limit_workers(cfg)
    if cfg.get("train_dataloader"):
        _check_masks(cfg.train_dataloader, data)
        if cfg.model.get("bbox_head", {}).get("type") == "YOLORHead":
            cfg.default_hooks.setdefault("anchors", {"type": "AnchorFitHook"})
        default = cfg.pop("default_length", None)
        if default and "max_iters" in cfg.train_cfg:
            count_epochs(cfg, default.epochs)
        if "train" in data.splits:
            set_default_length(cfg, default, len(data.split("train")))
    return data


def _check_masks(loader: dict, data: LabelledData) -> None:
    if any(step.get("with_mask") for step in components(loader)):
        for sample in data.splits.get("train", ()):
            if not all("mask" in one for one in sample.instance_dicts()):
                raise UserError(
                    f"This model learns masks, and an object in {sample.path} has none: give COCO "
                    "labels with a segmentation for each object, or choose a model without masks"
                )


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
