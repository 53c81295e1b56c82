"""The config of a `mmunified train` run, and its file `config.py`."""

import os
from pathlib import Path
from unittest.mock import patch

from mmengine.config import Config
from mmengine.dist import get_world_size, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.deploy.stored import KEPT_SETTINGS
from mmunified.engine import BestAndLastCheckpointHook
from mmunified.engine.fine_tune import is_encoder
from mmunified.engine.progress import say
from mmunified.engine.saving import replacing
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.configs import config_root
from mmunified.host.runner import as_list
from mmunified.host.safe_config import config_text, parse_config
from mmunified.unit.folders import adopt_network
from mmunified.workflows import settings
from mmunified.workflows.jobs import Data, job_for
from mmunified.workflows.own_data import DATA_VARIABLE
from mmunified.workflows.zoo import load_config

_HEADER = "# Written by `mmunified train`, which reads it again on --resume.\n"


def _load(model: str | Path, data: str | Path) -> Config:
    with patch.dict(os.environ, {DATA_VARIABLE: str(data)}):  # for a *_custom.py config
        cfg = load_config(model)
    imports = as_list(cfg.get("custom_imports", {}).get("imports"))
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
    read: dict[str, dict] | None = None,
) -> tuple[Config, Data]:
    """``read`` is given the checkpoint of ``weights``, for ``quiet_runner``."""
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
        batch = cfg.train_dataloader.batch_size * get_world_size()
        scaling.enable = scaling.get("enable", False) or batch < scaling.base_batch_size
    if size:
        job.set_size(cfg, size)
    if scratch:
        settings.drop_pretrained(cfg)
        settings.unfreeze(cfg)
    if weights:
        path, read = os.path.abspath(weights), {} if read is None else read
        read[path] = read_checkpoint(path)
        _start_from(cfg, path, read[path].get("meta", {}))
    found = job.use_data(cfg, data)
    found.split("train")  # raises if there is none
    return cfg, found


def _start_from(cfg: Config, weights: str, meta: dict) -> None:
    if adopted := adopt_network(cfg, meta):
        say("The network and optimiser are those of the checkpoint")
    if adopted or not is_encoder(meta):
        settings.drop_pretrained(cfg)
    elif cfg.model.get("backbone", {}).get("init_cfg"):  # The other parts keep their own.
        cfg.model.backbone.init_cfg = None
    cfg.load_from = weights


def set_epochs(cfg: Config, epochs: int, data: Data) -> None:
    steps = settings.steps_per_epoch(cfg, len(data.split("train")))
    settings.set_epochs(cfg, epochs, steps)


def check_run(cfg: Config) -> None:
    """Refuses settings under which a run would fail late, or leave no best.pth."""
    if not cfg.get("val_cfg"):
        raise UserError("best.pth is chosen by validation, so val_cfg cannot be None")
    saving = (cfg.get("default_hooks") or {}).get("checkpoint") or {}
    if saving.get("type") != BestAndLastCheckpointHook.__name__:
        raise UserError("default_hooks.checkpoint writes best.pth: leave its type as it is")
    length = "max_iters" if "max_iters" in cfg.train_cfg else "max_epochs"
    for key in {length, "val_interval"} & cfg.train_cfg.keys():
        if not isinstance(cfg.train_cfg[key], int | float) or cfg.train_cfg[key] < 1:
            raise UserError(f"train_cfg.{key}={cfg.train_cfg[key]}: set it to 1 or more")
    if cfg.train_cfg.get("val_begin", 1) > cfg.train_cfg.get(length, 1):
        raise UserError("best.pth is chosen by validation: lower train_cfg.val_begin")
    try:
        parse_config(config_text(cfg), only=KEPT_SETTINGS)
    except UserError as error:
        raise UserError(f"Our commands would refuse this model's checkpoint: {error}") from error


def stored_config(path: Path, model: str | Path, data: str | Path, options: dict | None) -> Config:
    """A run's config, read as data, for ``data``'s new place.

    ``model`` imports a user's parts. It and ``options`` vouch for settings that could do harm.
    """
    own = _load(model, data)
    if not path.is_file():
        raise UserError(f"{path} is missing: start a new run with --weights {path.parent}/last.pth")
    cfg = parse_config(path.read_text("utf-8-sig"), vouched=[own, options])
    cfg.custom_imports = own.custom_imports
    source = str(job_for(cfg).read(data).source)
    for part in settings.components(cfg):
        if part.get("type") in ("FolderDataset", "ImageFolderDataset"):
            part["source"] = source
    return cfg


def is_foreign(path: Path) -> bool:
    """Whether a file is there that no run wrote."""
    return path.is_file() and _HEADER.strip().encode() not in path.read_bytes()[:200]


def write_config(cfg: Config, path: Path) -> None:
    with replacing(path) as partial:
        partial.write_text(_HEADER + config_text(cfg), "utf-8")


class ConfigUpdate(Hook):
    """Stores the data's new place in a resumed run's config, once last.pth has been accepted."""

    def __init__(self, cfg: Config, path: Path) -> None:
        self.cfg, self.path = cfg, path

    def before_train(self, runner: Runner) -> None:
        if is_main_process() and not is_foreign(self.path):
            write_config(self.cfg, self.path)
