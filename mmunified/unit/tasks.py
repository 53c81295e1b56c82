"""Functions for config files, which give a UniT its tasks, their data and their schedule."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmdet.utils import get_test_pipeline_cfg

from mmunified.data import read_data
from mmunified.engine.coco_metric import COCO_DETECTIONS, detections_for
from mmunified.errors import UserError
from mmunified.unit.data.tables import table_answers

_STAGES = ("train", "val", "test")
_VALIDATIONS, _LONGEST_INTERVAL = 10, 10_000


@dataclass
class TaskSetup:
    """A ``Task``'s settings, and its data sets for training, validation and testing."""

    settings: dict
    data: Sequence[dict]
    ratio: float = 1.0
    batch_size: int | None = None


def detection_task(
    source: str | Path, ratio: float = 1.0, batch_size: int | None = None
) -> TaskSetup:
    """Detection on a folder in COCO, Pascal VOC or YOLO layout."""
    data = read_data(source)
    folder = {"type": "FolderDataset", "source": str(data.source)}
    folder_with_classes = {**folder, "metainfo": {"classes": data.classes}}
    splits = ("train", "val", "test" if "test" in data.splits else "val")
    sets = [{**folder_with_classes, "split": split} for split in splits]
    head: dict[str, Any] = {"num_classes": len(data.classes)}
    if (boxes := detections_for(data.most_objects())) > COCO_DETECTIONS:
        head["test_cfg"] = {"max_per_img": boxes}
    return TaskSetup({"head": head}, sets, ratio, batch_size)


def table_task(
    train: str | Path,
    val: str | Path,
    test: str | Path | None = None,
    *,
    text: str | Sequence[str] = (),
    label: str = "label",
    image: str | None = None,
    images: str | Path | None = None,
    ratio: float = 1.0,
    batch_size: int | None = None,
    **settings: Any,
) -> TaskSetup:
    """Classification of the rows of CSV, TSV or JSONL files. The answers are the training labels.

    Args:
        text, label, image: Columns: of one or two texts, of the answer, and of an image's path.
        images: The folder that those paths are relative to; by default the table's.
        settings: The ``Task``'s, such as ``max_tokens``.
    """
    texts, answers = [text] if isinstance(text, str) else list(text), table_answers(train, label)
    columns = {"type": "TableDataset", "text": texts, "label": label, "answers": answers}
    if image:
        columns |= {"image": image} | ({"images": str(images)} if images else {})
    sets = [{**columns, "ann_file": str(file)} for file in (train, val, test or val)]
    task = {"image": bool(image), "texts": len(texts), "every_token": bool(image and texts)}
    head = {"num_answers": len(answers)}
    return TaskSetup({**task, "head": head, **settings}, sets, ratio, batch_size)


def use_tasks(cfg: Any, steps: int, **tasks: TaskSetup) -> None:
    """Gives a config these tasks, and a run of ``steps``.

    Args:
        cfg: A UniT config, or the ``_base_`` of the file that calls this. One for detection alone
            gives up its task, whose settings every detection task here takes. One that has been
            through this function keeps its tasks.
    """
    if not tasks:
        raise UserError("use_tasks needs a task, such as cells=detection_task('data/cells')")
    if "max_iters" not in cfg.train_cfg:
        _make_multi_task(cfg)
    interval = min(_LONGEST_INTERVAL, math.ceil(steps / _VALIDATIONS))
    cfg.train_cfg.update(max_iters=steps, val_interval=interval)
    test_pipeline = get_test_pipeline_cfg(cfg)
    for name, setup in tasks.items():
        detects = "num_classes" in setup.settings["head"]
        defaults = copy.deepcopy(cfg.task_defaults["detection" if detects else "answers"])
        head = {**defaults["head"], **setup.settings["head"]}
        cfg.model.tasks[name] = {**defaults, **setup.settings, "head": head}
        reads_image = setup.settings.get("image", True)
        batch_size = setup.batch_size or (
            None if reads_image else cfg.task_defaults.text_batch_size
        )
        for stage, dataset in zip(_STAGES, setup.data, strict=True):
            loader = cfg[f"{stage}_dataloader"]
            # A flip or a crop would change the answer.
            plain = stage == "train" and reads_image and not detects
            loader.dataset.tasks[name] = {
                **dataset,
                **({"pipeline": test_pipeline} if plain else {}),
            }
            if batch_size:
                loader.batch_sampler.batch_sizes[name] = batch_size
        cfg.train_dataloader.batch_sampler.ratios[name] = setup.ratio


def _make_multi_task(cfg: Any) -> None:
    cfg.task_defaults.detection = next(iter(cfg.model.tasks.values()))
    cfg.model.tasks = {}
    for stage in _STAGES:
        loader, training = copy.deepcopy(cfg[f"{stage}_dataloader"]), stage == "train"
        pipeline = loader.dataset.pipeline
        loader.dataset = dict(
            type="MultiTaskDataset", tasks={}, pipeline=pipeline, test_mode=not training
        )
        sampler = (
            dict(type="TaskMixSampler", ratios={}) if training else dict(type="TaskBatchSampler")
        )
        loader.batch_sampler = {**sampler, "batch_sizes": {}}
        cfg[f"{stage}_dataloader"] = loader
    cfg.val_evaluator, cfg.test_evaluator = ({"type": "MultiTaskMetric"} for _ in range(2))
    cfg.train_cfg = {"type": "MultiTaskTrainLoop", "idle": "skip"}
    cfg.find_unused_parameters = True  # A step uses one task's parameters.
    cfg.log_processor.by_epoch = cfg.default_hooks.logger.log_metric_by_epoch = False
    cfg.default_hooks.checkpoint.metric = "tasks/mean"
    cfg.default_hooks.visualization.type = "UniTVisualizationHook"
    cfg.pop("default_length", None)
