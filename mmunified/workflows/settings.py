"""Changes to a detection config, each made in every place that it concerns."""

import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from mmdet.registry import TRANSFORMS
from mmengine.config import Config
from mmengine.dist import get_world_size

from mmunified.errors import UserError
from mmunified.host.configs import components
from mmunified.host.runner import as_list, merge_overrides

LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
VALIDATIONS = 10  # in a run
_TAKE_ANY_SIZE = ("YOLOR", "YOLORMultiPath", "RegionDetector")
_SIZE_KEYS = {"size", "scale", "scales", "img_scale", "crop_size", "border"}


def set_size(cfg: Config, size: int) -> None:
    """Sets the test images' long side, and scales every other size in the pipelines with it."""
    sides = [np.max(step[key]) for step, key in _sizes(cfg.test_dataloader)]
    if not sides:
        raise UserError("--size finds no resizing in this config's test pipeline: edit the config")
    ratio = size / int(max(sides))

    def scaled(value: Any) -> Any:
        if isinstance(value, int):
            return round(value * ratio)
        return type(value)(map(scaled, value))  # To mmcv, a tuple is one size and a list several.

    # One step can stand in several pipelines.
    for step, key in {(id(step), key): (step, key) for step, key in _sizes(cfg)}.values():
        step[key] = scaled(step[key])
    if size % 32 and cfg.model.type not in _TAKE_ANY_SIZE:
        preprocessor = cfg.model.get("data_preprocessor", {})
        preprocessor["pad_size_divisor"] = max(32, preprocessor.get("pad_size_divisor", 1))


def _sizes(settings: Any) -> Iterator[tuple[dict, str]]:
    """The pipeline steps that hold a size in pixels, with its key."""
    for step in components(settings):
        kind = str(step.get("type"))
        if kind == "MosaicDataset":
            yield step, "size"
        elif kind == "BatchSyncRandomResize":
            yield step, "random_size_range"
        elif "short_sides" in step:  # Fast R-CNN's pyramid
            yield from ((step, "short_sides"), (step, "max_long_side"))
        elif kind.isidentifier() and kind in TRANSFORMS:
            for key in _SIZE_KEYS & step.keys():
                if np.asarray(step[key]).dtype.kind == "i":  # not a share, a range or None
                    yield step, key


def steps_per_epoch(cfg: Config, images: int) -> int:
    return math.ceil(images / (cfg.train_dataloader.batch_size * get_world_size()))


def set_default_length(cfg: Config, default: Any, images: int) -> None:
    """Applies a config's ``default_length``, unless its ``max_epochs`` was changed."""
    if default and default.epochs == cfg.train_cfg.get("max_epochs"):
        steps = steps_per_epoch(cfg, images)
        set_epochs(cfg, max(default.epochs, math.ceil(default.min_steps / steps)), steps)


def innermost_holder(loader: dict) -> dict:
    """The loader or wrapper whose ``dataset`` wraps no other."""
    while "dataset" in loader["dataset"]:
        loader = loader["dataset"]
    return loader


def count_epochs(cfg: Config, epochs: int) -> None:
    """Turns a run that counts steps, with drops of the rate, into one of ``epochs``."""
    for scheduler in as_list(cfg.get("param_scheduler")):
        if "milestones" in scheduler:
            shares = [step / cfg.train_cfg.max_iters for step in scheduler["milestones"]]
            scheduler.update(by_epoch=True, milestones=[round(s * epochs) for s in shares])
    cfg.train_cfg.pop("max_iters")
    cfg.train_cfg.update(type="EpochBasedTrainLoop", max_epochs=epochs, val_interval=1)
    cfg.train_dataloader.sampler.type = "DefaultSampler"
    cfg.log_processor.by_epoch = cfg.default_hooks.logger.log_metric_by_epoch = True


def set_epochs(cfg: Config, epochs: int, steps_per_epoch: int) -> None:
    """Stretches the whole schedule to ``epochs``."""
    if "max_epochs" not in cfg.train_cfg:
        raise UserError("This config counts steps: set train_cfg.max_iters with --cfg-options")
    ratio = epochs / cfg.train_cfg.max_epochs
    cfg.train_cfg.update(max_epochs=epochs, val_interval=math.ceil(epochs / VALIDATIONS))
    cfg.train_cfg.pop("dynamic_intervals", None)
    for scheduler in as_list(cfg.get("param_scheduler")):
        if not scheduler.get("by_epoch", True):
            if scheduler["type"] == "LinearLR":  # a warm-up
                scheduler["end"] = min(scheduler["end"], max(2, epochs * steps_per_epoch // 4))
            continue
        if "begin" in scheduler:
            scheduler["begin"] = int(scheduler["begin"] * ratio)
        for key in {"end", "T_max"} & scheduler.keys():
            scheduler[key] = math.ceil(scheduler[key] * ratio)
        if "milestones" in scheduler:
            scheduler["milestones"] = [math.ceil(m * ratio) for m in scheduler["milestones"]]
    for hook in as_list(cfg.get("custom_hooks")):
        for key in {"switch_epoch", "num_last_epochs"} & hook.keys():  # RTMDet's, YOLOX's
            hook[key] = round(hook[key] * ratio)


def limit_workers(cfg: Config) -> None:
    """No more loader processes than suit this machine: without a GPU they slow the network."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's ranks on this machine
    most = max(cores - 1, 0) if torch.cuda.is_available() else cores // 8
    for loader in filter(None, map(cfg.get, LOADERS)):
        workers = min(most, loader.get("num_workers", most))
        loader.update(num_workers=workers, persistent_workers=workers > 0)
        if "pin_memory" in loader:  # PyTorch warns of it without a GPU.
            loader["pin_memory"] &= torch.cuda.is_available()


def drop_pretrained(cfg: Config) -> None:
    """Starts every part from random weights, so that nothing is downloaded."""
    cfg["load_from"] = None
    for part in components(cfg.model):
        rules = components(part.get("init_cfg"))
        if any("checkpoint" in one or one.get("type") == "Pretrained" for one in rules):
            part["init_cfg"] = None
        if isinstance(part.get("pretrained"), str):
            part["pretrained"] = None


def unfreeze(cfg: Config) -> None:
    """Freezing suits pretrained stages; random ones must learn."""
    backbone = cfg.model.get("backbone", {})
    for key, value in (("frozen_stages", -1), ("norm_eval", False)):
        if key in backbone:
            backbone[key] = value
    if "requires_grad" in backbone.get("norm_cfg", {}):
        backbone["norm_cfg"]["requires_grad"] = True


def merge_options(cfg: Config, options: dict | None) -> None:
    """Applies mmdet's ``--cfg-options``."""
    merge_overrides(cfg, options)
    for loader in filter(None, map(cfg.get, LOADERS)):
        if not loader.get("num_workers"):
            loader["persistent_workers"] = False
