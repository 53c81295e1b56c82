"""`mmunified test`: a checkpoint's metrics on labelled data, and a report of its errors."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmdet.utils import get_test_pipeline_cfg
from mmengine.config import Config

from mmunified.deploy.export.model import ExportedModel, describe_file, read_model
from mmunified.deploy.stored import StoredModel
from mmunified.engine.curves import Curves
from mmunified.errors import UserError, check_choice
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.configs import components
from mmunified.host.runner import as_list, quiet_runner
from mmunified.unit.folders import detection_tasks, keep_detection
from mmunified.workflows.own_data import use_data, use_proposals
from mmunified.workflows.pretraining import use_test_images
from mmunified.workflows.report.page import report_path
from mmunified.workflows.report.scores import Scores, record_matches
from mmunified.workflows.settings import merge_options


def evaluate(
    checkpoint: str | Path,
    data: str | Path,
    split: str | None = None,
    batch_size: int | None = None,
    cfg_options: dict | None = None,
    out: str | Path | None = None,
    curves_from: str | Path | None = None,
    proposals: str | Path | None = None,
    task: str | None = None,
) -> dict:
    """The ``metrics``, overall and ``per_class``, on a split: by default test, else val.

    Data with no splits is tested on the images that the checkpoint was not trained on.

    Args:
        checkpoint: Or an export.
        out: The report's HTML file, or its folder; by default that of the checkpoint.
        curves_from: A later checkpoint of the same run, whose training curves go further.
        proposals: A proposal file to use in place of the model's RPN.
        task: One of a UniT's detection tasks; by default the first.
    """
    stored = read_model(checkpoint, cfg_options)
    curves = Curves.stored_in(read_checkpoint(curves_from)["meta"] if curves_from else stored.meta)
    if is_encoder := stored.cfg.model.type == "CPC":
        cfg, source = _test_config(stored), Path(data).absolute()
        use_test_images(cfg, data, split)
    else:
        stored = with_detection_only(stored, task)
        cfg, source = _detector_test_config(stored, data, split, proposals)
    if batch_size:
        cfg.test_dataloader.batch_size = batch_size
    merge_options(cfg, cfg_options)
    split = str(cfg.test_dataloader.dataset.split)
    report = report_path(out, stored.path, split)
    with (
        tempfile.TemporaryDirectory() as cfg.work_dir,
        stored.limiting_layers(),
        quiet_runner(cfg) as runner,
    ):
        if is_encoder:  # Only its validation computes InfoNCE.
            runner.model.test_step = runner.model.val_step
        record_matches(runner.test_loop)
        scores = Scores.of(runner.test_loop, split, runner.test())
    return scores.report(report, stored.path, source, curves, stored.trained_on)


def _detector_test_config(
    stored: StoredModel, data: str | Path, split: str | None, proposals: str | Path | None
) -> tuple[Config, Path]:
    """With the data's own path."""
    if stored.cfg.model.type == ExportedModel.__name__ and not stored.cfg.test_evaluator:
        raise UserError(f"`test` scores an export's boxes, and {stored.path} gives none")
    cfg = _test_config(stored)
    labelled = use_data(cfg, data, stored.classes, split_seed(stored))
    dataset = cfg.test_dataloader.dataset
    has_no_splits = dataset.split == "val" and labelled.held_out_seed is not None
    dataset.split = split or ("all" if has_no_splits else dataset.split)
    samples = labelled.split(dataset.split)
    unseen = [i for i, sample in enumerate(samples) if sample.fingerprint not in stored.trained_on]
    if has_no_splits and not split and unseen:
        dataset.indices = unseen
    if proposals:
        use_proposals(cfg, proposals)
    return cfg, labelled.source


def split_seed(stored: StoredModel) -> int:
    """Data without a validation split is split again as it was for training."""
    return next((p["split_seed"] for p in components(stored.cfg) if "split_seed" in p), 0)


def with_detection_only(stored: StoredModel, task: str | None) -> StoredModel:
    """A UniT without its other tasks. Any other model as it is."""
    if not (stored.cfg.model.type.endswith("UniT") and stored.cfg.model.get("tasks")):
        is_export = stored.cfg.model.type == ExportedModel.__name__
        only = describe_file(stored.path).task.name if is_export else "detection"
        check_choice("task", task or only, [only])
        return stored
    if task:
        check_choice("task", task, detection_tasks(stored.cfg.model))
    cfg = copy.deepcopy(stored.cfg)
    cfg.model.tasks = {task: cfg.model.tasks[task]} if task else cfg.model.tasks
    keep_detection(cfg)
    (kept,) = cfg.model.tasks.values()
    return replace(stored, cfg=cfg, classes=tuple(kept.get("classes") or stored.classes))


def metric_settings(stored: StoredModel) -> list[dict]:
    """The stored metrics, without the files that they would read or write."""
    return [
        {key: value for key, value in metric.items() if "file" not in key}
        for metric in as_list(stored.cfg.test_evaluator)
    ]


def _test_config(stored: StoredModel) -> Config:
    """Only what testing needs: a stored config's hooks and output files are not ours to run."""
    loader = stored.cfg.test_dataloader
    settings: dict[str, Any] = {
        "default_scope": "mmdet",
        "model": stored.cfg.model,
        "load_from": str(stored.path) if stored.state_dict else None,
        "test_cfg": {"type": "TestLoop"},
        "test_dataloader": {
            "batch_size": loader.get("batch_size", 1),
            "num_workers": 4,
            "sampler": {"type": "DefaultSampler", "shuffle": False},
            "dataset": {"pipeline": get_test_pipeline_cfg(stored.cfg)},
        },
        "test_evaluator": metric_settings(stored),
        "default_hooks": {
            "progress": {"type": "ProgressBarHook"},
            "fast": {"type": "FastTestHook"},
        },
    }
    if "tasks" in stored.cfg.model:  # It drops the weights of the other tasks.
        settings["default_hooks"]["fine_tune"] = {"type": "UniTTaskHook"}
    return Config(settings, format_python_code=False)
