"""`mmunified train`: builds a config for a user's data, and hands it to MMEngine's runner."""

import sys
import time
from pathlib import Path

from mmengine.config import Config

from mmunified.engine import ProgressBarHook
from mmunified.engine.checkpoint_hook import RUN_FILES
from mmunified.errors import UserError
from mmunified.host.runner import quiet_runner
from mmunified.workflows import run_config, settings
from mmunified.workflows.evaluate import evaluate
from mmunified.workflows.jobs import job_for
from mmunified.workflows.own_data import use_proposals
from mmunified.workflows.pacing import epochs_within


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
    proposals: str | Path | None = None,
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
        cfg, found = run_config.new_config(model, data, size, weights, scratch, batch_size, seed)
        _say(found.report())
        if proposals:
            use_proposals(cfg, proposals)
        if epochs:
            run_config.set_epochs(cfg, epochs, found)
        settings.merge_options(cfg, cfg_options)
        if not cfg.get("val_cfg"):
            raise UserError("best.pth is chosen by validation, so val_cfg cannot be None")
        if minutes:
            epochs = epochs_within(cfg, start + 60 * minutes)
            run_config.set_epochs(cfg, epochs, found)
    planned, best_epoch = _run(cfg, out, resuming)

    best, validated = out / "best.pth", cfg.val_dataloader.dataset
    job_for(cfg).draw_samples(best, cfg, out / "samples.jpg")
    validation = evaluate(
        best,
        data,
        validated.split,
        out=out / "report.html",
        curves_from=out / "last.pth",
        proposals=validated.get("proposal_file"),
    )
    return {
        "checkpoint": str(best),
        "config": str(out / "config.py"),
        "curves": str(out / "curves.png"),
        "report": str(out / "report.html"),
        "samples": str(out / "samples.jpg"),
        "epochs": planned,
        "best_epoch": best_epoch,
        "validation": validation,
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
