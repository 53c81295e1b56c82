"""`mmunified train`: builds a config for a user's data, and hands it to MMEngine's runner."""

import sys
import time
from pathlib import Path

from mmengine.config import Config

from mmunified.data import read_data
from mmunified.data.images import read_image
from mmunified.deploy import load
from mmunified.engine import ProgressBarHook
from mmunified.engine.checkpoint_hook import RUN_FILES
from mmunified.errors import UserError
from mmunified.host.runner import quiet_runner
from mmunified.workflows import run_config, settings
from mmunified.workflows.drawing import contact_sheet, fit_to_cell, write_image
from mmunified.workflows.evaluate import evaluate
from mmunified.workflows.own_data import steps_per_epoch
from mmunified.workflows.pacing import epochs_within
from mmunified.workflows.predict import draw_detections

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

    With ``resume``, a run that ``out`` holds goes on with the settings in its config.py.
    """
    start = time.monotonic()
    out = Path(out).absolute()
    resuming = resume and (out / "last.pth").exists()
    if resuming:
        cfg = run_config.stored_config(out / "config.py", model, data)
        _say(f"Resuming {out / 'last.pth'} with the settings in {out / 'config.py'}")
    else:
        if resume:
            _say(f"{out} has no last.pth to resume: starting anew, with this command's options")
        elif any((out / name).exists() for name in RUN_FILES):
            raise UserError(f"{out} holds an earlier run: add --resume, or choose another --out")
        if run_config.is_foreign(out / "config.py"):
            raise UserError(f"{out / 'config.py'} would be overwritten: choose another --out")
        cfg, labelled = run_config.new_config(model, data, size, weights, scratch, batch_size, seed)
        _say(labelled.report())
        if epochs:
            settings.set_epochs(cfg, epochs, steps_per_epoch(cfg, labelled))
        settings.merge_options(cfg, cfg_options)
        if not cfg.get("val_cfg"):
            raise UserError("best.pth is chosen by validation, so val_cfg cannot be None")
        if minutes:
            epochs = epochs_within(cfg, start + 60 * minutes)
            settings.set_epochs(cfg, epochs, steps_per_epoch(cfg, labelled))
    planned, best_epoch = _run(cfg, out, resuming)

    best = out / "best.pth"
    _draw_samples(best, cfg, out / "samples.jpg")
    return {
        "checkpoint": str(best),
        "config": str(out / "config.py"),
        "curves": str(out / "curves.png"),
        "samples": str(out / "samples.jpg"),
        "epochs": planned,
        "best_epoch": best_epoch,
        "validation": evaluate(best, data, cfg.val_dataloader.dataset.split),
        "seconds": time.monotonic() - start,
    }


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _run(cfg: Config, out: Path, resuming: bool) -> tuple[int, int]:
    """Trains, and returns the number of epochs and the best one."""
    run_config.write_config(cfg, out / "config.py")
    run = Config({**cfg.to_dict(), "work_dir": str(out)}, format_python_code=False)
    if resuming:
        settings.drop_pretrained(run)
        run.update(resume=True, load_from=str(out / "last.pth"))
    with quiet_runner(run) as runner:
        runner.register_hook(ProgressBarHook())
        runner.train()
    return runner.max_epochs, runner.message_hub.get_info("best_epoch")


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
