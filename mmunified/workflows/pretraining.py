"""Points a CPC config at a folder of images, and shows what an encoder has learned."""

import math
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from mmengine.config import Config

from mmunified.cpc.datasets import ResizedImages
from mmunified.cpc.folder import MAX_VALIDATION_IMAGES, ImageFolder, read_images
from mmunified.cpc.pretrainer import FROM_LOADED_KEY
from mmunified.deploy import load
from mmunified.deploy.stored import StoredModel
from mmunified.errors import UserError
from mmunified.host.configs import components
from mmunified.host.safe_config import parse_config
from mmunified.workflows.drawing import write_image
from mmunified.workflows.own_data import DATA_VARIABLE
from mmunified.workflows.settings import (
    LOADERS,
    innermost_holder,
    limit_workers,
    set_default_length,
)

_QUERIES, _NEIGHBOURS, _CANDIDATES, _THUMBNAIL = 8, 7, 256, 128


def use_images(cfg: Config, source: str | Path | None = None) -> ImageFolder:
    """Makes the data sets and run length of ``cfg`` follow a folder, by default MMUNIFIED_DATA."""
    source = source or os.environ.get(DATA_VARIABLE)
    if not source:
        raise UserError(f"Set {DATA_VARIABLE} to the folder of your images")
    folder = read_images(source)
    for loader, split in zip(LOADERS, ("train", "val", "val"), strict=True):
        holder = innermost_holder(cfg[loader])
        pipeline = holder["dataset"].get("pipeline", [])
        holder["dataset"] = _dataset(folder, split, pipeline)
    limit_workers(cfg)
    set_default_length(cfg, cfg.pop("default_length", None), len(folder.split("train")))
    return folder


def _dataset(folder: ImageFolder, split: str, pipeline: list) -> dict:
    dataset = dict(type="ImageFolderDataset", source=str(folder.source), split=split)
    testing = dict(test_mode=True, limit=MAX_VALIDATION_IMAGES, pipeline=pipeline)
    return dataset | testing if pipeline else dataset


def image_size(cfg: Config) -> int:
    """The side of the square that an encoder's test pipeline makes."""
    return next(max(part["scale"]) for part in components(cfg.test_dataloader) if "scale" in part)


def began_from_weights(encoder: StoredModel) -> bool:
    """Whether its pretraining started from loaded weights, and not from random ones."""
    if FROM_LOADED_KEY in encoder.meta:
        return encoder.meta[FROM_LOADED_KEY]
    loads = parse_config(encoder.meta["cfg"], only=("load_from", "resume"))
    return any(part.get("type") == "Pretrained" for part in components(encoder.cfg.model)) or bool(
        loads.get("load_from") and not loads.get("resume")
    )


def set_size(cfg: Config, size: int) -> None:
    """Sets the side of the images, and scales the grid with it."""
    ratio = size / image_size(cfg)
    grid = cfg.model.grid
    patch = 2 * max(1, int(grid.patch * ratio / 2))  # even, so that half of it is a stride
    if grid.get("stride"):
        grid.stride = math.ceil(grid.stride * patch / grid.patch)
    grid.update(span=int(grid.span * ratio), patch=patch)
    for part in components([cfg[loader] for loader in LOADERS]):
        if part.get("type") == "ResizedDataset":
            part["size"] = size
        elif part.get("type") == "Resize":
            part["scale"] = (size, size)


def use_test_images(cfg: Config, data: str | Path, split: str | None) -> None:
    """Points a config's test at a folder's split: by default test, else val."""
    folder, loader = read_images(data), cfg.test_dataloader
    loader.dataset = _dataset(folder, split or folder.scored_split, loader.dataset.pipeline)
    cfg.test_evaluator = {"type": "CPCMetric"}
    limit_workers(cfg)


def draw_neighbours(checkpoint: Path, cfg: Config, path: Path) -> None:
    """Each row is a validation image, and then the ones with the nearest embeddings."""
    pictures = read_images(cfg.val_dataloader.dataset.source).split("val")
    paths = [one.path for one in pictures[:: math.ceil(len(pictures) / _CANDIDATES)]]
    embeddings = torch.tensor([result["embedding"] for result in load(checkpoint)(paths)])
    unit = F.normalize(embeddings - embeddings.mean(0), dim=1)
    queries = unit[:: math.ceil(len(paths) / _QUERIES)]
    nearest = (queries @ unit.T).topk(min(1 + _NEIGHBOURS, len(paths))).indices.tolist()
    images = ResizedImages(paths, _THUMBNAIL)
    rows = [torch.cat([F.pad(images[index], (2,) * 4) for index in row], dim=2) for row in nearest]
    write_image(path, torch.cat(rows, dim=1).permute(1, 2, 0).contiguous().numpy())
