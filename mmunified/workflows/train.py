"""`mmunified train`: builds a config for a user's data, and hands it to MMEngine's runner."""

import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

from mmengine.config import Config

from mmunified.data import LabelledData, read_data
from mmunified.data.images import read_image
from mmunified.deploy import load
from mmunified.deploy.stored import StoredModel
from mmunified.engine import BestAndLastCheckpointHook, ProgressBarHook
from mmunified.engine.checkpoint_hook import RUN_FILES
from mmunified.errors import UserError
from mmunified.host.configs import config_root
from mmunified.host.runner import quiet_runner
from mmunified.host.safe_config import config_text
from mmunified.workflows import settings
from mmunified.workflows.drawing import contact_sheet, fit_to_cell, write_image
from mmunified.workflows.evaluate import evaluate
from mmunified.workflows.own_data import DATA_VARIABLE, steps_per_epoch, use_data
from mmunified.workflows.pacing import epochs_within
from mmunified.workflows.predict import draw_detections
from mmunified.workflows.zoo import load_config

_PICTURED_IMAGES = 8


def train(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    epochs: int | None = None,
    minutes: float | None = None,
    size: int | None = None,
    weights: str | Path | None = None,
    scratch: bool = False,
    resume: bool = False,
    batch_size: int | None = None,
    seed: int = 0,
    cfg_options: dict | None = None,
) -> dict:
    """Trains, and returns the best checkpoint's path and its validation results.

    With ``resume``, a run that ``out`` holds goes on with the settings it was started with.
    """
    start = time.monotonic()
    out = Path(out).absolute()
    if resume and (out / "last.pth").exists():
        cfg = _resumed_config(out, data)
        _say(f"Resuming {out / 'last.pth'} with the settings it was started with")
    else:
        if not resume and any((out / name).exists() for name in RUN_FILES):
            raise UserError(f"{out} holds an earlier run: add --resume, or choose another --out")
        cfg, labelled = _new_config(model, data, size, weights, scratch, batch_size, seed)
        _say(labelled.report())
        if epochs:
            settings.set_epochs(cfg, epochs, steps_per_epoch(cfg, labelled))
        settings.merge_options(cfg, cfg_options)
        if minutes:
            epochs = epochs_within(cfg, start + 60 * minutes)
            settings.set_epochs(cfg, epochs, steps_per_epoch(cfg, labelled))
            _say(f"{epochs} epochs fit in {minutes:g} minutes")
    best_epoch = _run(cfg, out)

    best = out / "best.pth"
    _draw_samples(best, cfg, out / "samples.jpg")
    return {
        "checkpoint": str(best),
        "config": str(out / "config.py"),
        "curves": str(out / "curves.png"),
        "samples": str(out / "samples.jpg"),
        "epochs": cfg.train_cfg.max_epochs,
        "best_epoch": best_epoch,
        "validation": evaluate(best, data, cfg.val_dataloader.dataset.split),
        "seconds": time.monotonic() - start,
    }


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _new_config(
    model: str | Path,
    data: str | Path,
    size: int | None,
    weights: str | Path | None,
    scratch: bool,
    batch_size: int | None,
    seed: int,
) -> tuple[Config, LabelledData]:
    with patch.dict(os.environ, {DATA_VARIABLE: str(data)}):  # for a *_custom.py config
        cfg = load_config(model)
    cfg.custom_imports = {
        "imports": sorted(
            {"mmunified", *settings.as_list(cfg.get("custom_imports", {}).get("imports"))}
        )
    }
    hooks = cfg.get("default_hooks", {})
    if hooks.get("checkpoint", {}).get("type") != BestAndLastCheckpointHook.__name__:
        cfg.default_hooks = {
            **hooks,
            **load_config(config_root() / "_base_/runtime.py").default_hooks,
        }
    cfg.randomness = {**cfg.get("randomness", {}), "seed": seed}
    if batch_size:
        cfg.train_dataloader.batch_size = batch_size
    if size:
        settings.set_size(cfg, size)
    if scratch or weights:
        settings.drop_pretrained(cfg)
    if scratch:
        settings.unfreeze(cfg)
    if weights:
        cfg.load_from = str(Path(weights).absolute())
    labelled = use_data(cfg, data)
    labelled.split("train")  # raises if there is none
    return cfg, labelled


def _resumed_config(out: Path, data: str | Path) -> Config:
    cfg = Config(StoredModel.read(out / "last.pth").cfg.to_dict(), format_python_code=False)
    cfg.custom_imports = {"imports": ["mmunified"]}
    for part in settings.components(cfg):
        if part.get("type") == "FolderDataset":  # The data may have moved.
            part["source"] = str(read_data(data).source)
    settings.drop_pretrained(cfg)
    settings.set_workers(cfg)
    cfg.update(resume=True, load_from=str(out / "last.pth"))
    return cfg


def _run(cfg: Config, out: Path) -> int:
    """Trains, and returns the best epoch."""
    cfg.pop("work_dir", None)  # so that `mim train` on config.py does not write here
    path = out / "config.py"
    try:
        out.mkdir(parents=True, exist_ok=True)
        text = path.read_text("utf-8") if cfg.get("resume") and path.exists() else config_text(cfg)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out") from error
    run = Config({**cfg, "work_dir": str(out)}, filename=path, format_python_code=False)
    with quiet_runner(run) as runner:
        path.write_text(text, "utf-8")  # The runner has replaced it with its own dump.
        runner.register_hook(ProgressBarHook())
        runner.train()
    return runner.message_hub.get_info("best_epoch")


def _draw_samples(checkpoint: Path, cfg: Config, path: Path) -> None:
    dataset = cfg.val_dataloader.dataset
    samples = read_data(dataset.source, seed=dataset.split_seed).split(dataset.split)
    predictor = load(checkpoint)
    cells = []
    for sample in samples[:: max(1, len(samples) // _PICTURED_IMAGES)][:_PICTURED_IMAGES]:
        image = read_image(sample.path)
        cell = fit_to_cell(image)  # before drawing, so that the tags stay sharp
        detections = predictor(image)["detections"]
        for one in detections:
            one["box"] = [value * cell.shape[1] / image.shape[1] for value in one["box"]]
        cells.append(draw_detections(cell, detections, predictor.classes))
    write_image(path, contact_sheet(cells))
