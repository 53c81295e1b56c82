"""`mmunified train`: builds a config for a user's data, and hands it to MMEngine's runner."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmengine.config import Config
from mmengine.dist import barrier, is_main_process

from mmunified.engine.progress import ProgressBarHook, say
from mmunified.engine.run_folder import BEST, LAST, RUN_FILES, claim, set_aside
from mmunified.engine.saving import FULL_DISK, write_error
from mmunified.errors import UserError
from mmunified.host.runner import counted_unit, quiet_runner, units_planned
from mmunified.workflows import run_config, settings
from mmunified.workflows.evaluate import evaluate
from mmunified.workflows.jobs import job_for
from mmunified.workflows.own_data import use_proposals
from mmunified.workflows.pacing import epochs_within
from mmunified.workflows.report.scores import BestValidation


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
    read: dict[str, dict] = {}
    resuming = resume and (out / LAST).exists()
    if resuming:
        cfg = run_config.stored_config(out / "config.py", model, data, cfg_options)
        say(f"Resuming {out / LAST} with the settings in {out / 'config.py'}")
    else:
        _check_unused(out, resume)
        if resume:
            say(f"{out} has no {LAST} to resume: starting anew, with this command's options")
        cfg, found = run_config.new_config(
            model, data, size, weights, scratch, batch_size, seed, read
        )
        say(found.report())
        if proposals:
            use_proposals(cfg, proposals)
        if epochs:
            run_config.set_epochs(cfg, epochs, found)
        settings.merge_options(cfg, cfg_options)
        run_config.check_run(cfg)
        if minutes:
            epochs = epochs_within(cfg, start + 60 * minutes)
            run_config.set_epochs(cfg, epochs, found)
    with _working_in(out):
        if is_main_process() and not resuming:
            _check_unused(out, resume)  # Another run may have come and gone since.
            _spare_earlier_results(out)
            run_config.write_config(cfg, out / "config.py")
        best = BestValidation()
        length = _run(cfg, out, resuming, read, best)
        validation = _report(cfg, out, data, best)
    return {
        "checkpoint": str(out / BEST),
        "config": str(out / "config.py"),
        "curves": str(out / "curves.png"),
        "report": str(out / "report.html"),
        "samples": str(out / "samples.jpg"),
        **length,
        "validation": validation,
        "seconds": time.monotonic() - start,
    }


def _check_unused(out: Path, resume: bool) -> None:
    if not resume and any((out / name).exists() for name in RUN_FILES):
        raise UserError(f"{out} holds an earlier run: add --resume, or choose another --out")
    if run_config.is_foreign(out / "config.py"):
        raise UserError(f"{out / 'config.py'} would be overwritten: choose another --out")


def _spare_earlier_results(out: Path) -> None:
    if any((out / name).exists() for name in RUN_FILES):
        aside = set_aside(out, [*RUN_FILES, "config.py"], time.strftime("%Y%m%d_%H%M%S"))
        say(f"Moved an earlier run's results to {aside}")


@contextmanager
def _working_in(out: Path) -> Iterator[None]:
    barrier()  # Every rank has now seen the folder as it was.
    lock = claim(out) if is_main_process() else None
    try:
        yield
    except OSError as error:  # The log and the report may be the first to find the disk full.
        if error.errno not in FULL_DISK:
            raise
        raise write_error(Path(error.filename or out), error) from error
    finally:
        if lock:
            lock.release(force=True)


def _run(
    cfg: Config, out: Path, resuming: bool, read: dict[str, dict], best: BestValidation
) -> dict[str, int]:
    """Trains, and returns the number of epochs and the best one, or the same of steps."""
    run = Config({**cfg.to_dict(), "work_dir": str(out)}, format_python_code=False)
    if resuming:
        settings.drop_pretrained(run)
        run.update(resume=True, load_from=str(out / LAST))
    with quiet_runner(run, read) as runner:
        runner.register_hook(ProgressBarHook())
        runner.register_hook(best)
        if resuming:
            runner.register_hook(run_config.ConfigUpdate(cfg, out / "config.py"))
        runner.train()
    barrier()
    unit, hub = counted_unit(runner), runner.message_hub
    return {f"{unit}s": units_planned(runner), f"best_{unit}": hub.get_info(f"best_{unit}")}


def _report(cfg: Config, out: Path, data: str | Path, best: BestValidation) -> dict:
    if is_main_process():
        job_for(cfg).draw_samples(out / BEST, cfg, out / "samples.jpg")
    validated = cfg.val_dataloader.dataset
    # A resumed run may not have beaten its earlier best.
    return best.report(out / "report.html", out / BEST, Path(validated.source)) or evaluate(
        out / BEST,
        data,
        validated.split,
        out=out / "report.html",
        curves_from=out / LAST,
        proposals=validated.get("proposal_file"),
    )
