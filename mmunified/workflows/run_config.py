"""The config of a `mmunified train` run, and its file `config.py`."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

from mmengine.config import Config

from mmunified.engine import BestAndLastCheckpointHook
from mmunified.engine.fine_tune import is_encoder
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.configs import config_root
from mmunified.host.safe_config import config_text, parse_config
from mmunified.unit.folders import adopt_network
from mmunified.workflows import settings
from mmunified.workflows.jobs import Data, job_for
from mmunified.workflows.own_data import DATA_VARIABLE
from mmunified.workflows.writing import writing_to
from mmunified.workflows.zoo import load_config

_HEADER = "# Written by `mmunified train`, which reads it again on --resume.\n"


def _load(model: str | Path, data: str | Path) -> Config:
    with patch.dict(os.environ, {DATA_VARIABLE: str(data)}):  # for a *_custom.py config
        cfg = load_config(model)
    imports = settings.as_list(cfg.get("custom_imports", {}).get("imports"))
    cfg.custom_imports = {"imports": list(dict.fromkeys(["mmunified", *imports]))}
    return cfg


def new_config(
    model: str | Path,
    data: str | Path,
    size: int | None,
    weights: str | Path | None,
    scratch: bool,
    batch_size: int | None,
    seed: int,
) -> tuple[Config, Data]:
    cfg = _load(model, data)
    if cfg.get("train_cfg", {}).get("type") == "MultiTaskTrainLoop":
        raise UserError(f"{model} names its own data sets: run `mim train mmdet {model}`")
    job = job_for(cfg)
    cfg.pop("work_dir", None)  # so that `mim train` on config.py does not write into this run
    hooks = cfg.get("default_hooks", {})
    if hooks.get("checkpoint", {}).get("type") != BestAndLastCheckpointHook.__name__:
        ours = load_config(config_root() / "_base_/runtime.py").default_hooks
        cfg.default_hooks = {**hooks, **ours}
    cfg.randomness = {**cfg.get("randomness", {}), "seed": seed}
    if batch_size:
        cfg.train_dataloader.batch_size = batch_size
    scaling = cfg.get("auto_scale_lr")
    if scaling and "schedule" not in hooks:  # mmdet's rates are set for 8 GPUs; YOLOR's adapt.
        scaling.enable |= cfg.train_dataloader.batch_size < scaling.base_batch_size
    if size:
        job.set_size(cfg, size)
    if scratch:
        settings.drop_pretrained(cfg)
        settings.unfreeze(cfg)
    if weights:
        _start_from(cfg, Path(weights).absolute())
    found = job.use_data(cfg, data)
    found.split("train")  # raises if there is none
    return cfg, found


def _start_from(cfg: Config, weights: Path) -> None:
    meta = read_checkpoint(weights).get("meta", {})
    if adopt_network(cfg, meta):
        print("The network and optimiser are those of the checkpoint", file=sys.stderr)
    if not is_encoder(meta):
        settings.drop_pretrained(cfg)
    elif cfg.model.get("backbone", {}).get("init_cfg"):  # The other parts keep their own.
        cfg.model.backbone.init_cfg = None
    cfg.load_from = str(weights)


def set_epochs(cfg: Config, epochs: int, data: Data) -> None:
    steps = settings.steps_per_epoch(cfg, len(data.split("train")))
    settings.set_epochs(cfg, epochs, steps)


def stored_config(path: Path, model: str | Path, data: str | Path) -> Config:
    """A run's config, read as data, for ``data``'s new place. ``model`` imports a user's parts."""
    imports = _load(model, data).custom_imports
    if not path.is_file():
        raise UserError(f"{path} is missing: start a new run with --weights {path.parent}/last.pth")
    cfg = parse_config(path.read_text("utf-8"))
    cfg.custom_imports = imports
    source = str(job_for(cfg).read(data).source)
    for part in settings.components(cfg):
        if part.get("type") in ("FolderDataset", "ImageFolderDataset"):
            part["source"] = source
    return cfg


def is_foreign(path: Path) -> bool:
    """Whether a file is there that no run wrote."""
    return path.is_file() and not path.read_bytes().startswith(_HEADER.strip().encode())


def write_config(cfg: Config, path: Path) -> None:
    with writing_to(path):
        path.write_text(_HEADER + config_text(cfg), "utf-8")
