"""The full-size UniT, with seeded weights, answering several questions on one image."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from benchmarks.comparing import DEVICE, OUR_DTYPE, Comparison, Ours, largest_gap
from benchmarks.materials import Materials
from benchmarks.scoring import Truth
from benchmarks.sides import Job
from mmdet.registry import DATASETS, MODELS
from mmengine.dataset import pseudo_collate

from mmunified.deploy.fast import fastest
from mmunified.host.precision import autocast
from mmunified.unit import table_task, use_tasks
from mmunified.workflows.settings import set_size
from mmunified.workflows.zoo import load_config

# VQAv2 has 5.4 for each image.
_QUESTIONS = ("What is this?", "How many people are there?", "Is it sunny?", "Where is it?", "Why?")


def _answering(table: Path, size: int, dtype: torch.dtype | None = None) -> Job:
    """Ours, or with a ``dtype`` a loop over the questions."""
    cfg = load_config("unit")
    use_tasks(cfg, 1, vqa=table_task(table, table, text="question", image="image"))
    set_size(cfg, size)
    cfg.model.test_dtype = "float32" if dtype else "auto"
    model, rows = MODELS.build(cfg.model).to(DEVICE).eval(), range(len(_QUESTIONS))
    model, batches = (model, [[row] for row in rows]) if dtype else (fastest(model), [rows])
    unread, samples = DATASETS.build(cfg.test_dataloader.dataset), []

    @torch.no_grad()
    def work() -> None:
        samples.clear()
        for batch in batches:
            dataset = copy.deepcopy(unread)  # with no image in memory
            with autocast(DEVICE, dtype or torch.float32):
                samples.extend(model.test_step(pseudo_collate([dataset[row] for row in batch])))

    return Job(work, lambda: torch.stack([one.pred_scores for one in samples]).cpu().numpy())


def vqa(given: Materials) -> Iterator[Comparison]:
    image, table = Truth(given.coco, "val", 1).paths[0], given.out / "questions.tsv"
    lines = [f"{image}\t{question}\t{n}\n" for n, question in enumerate(_QUESTIONS)]
    table.write_text("image\tquestion\tlabel\n" + "".join(lines))
    for size in (800, 1333):
        side = partial(_answering, table, size)
        yield Comparison(
            f"`unit`, {len(_QUESTIONS)} questions on an image at {round(800 * size / 1333)}",
            "A loop over the questions",
            side,
            [Ours(side, OUR_DTYPE, 3)],
            partial(largest_gap, "Seeded: scores"),
            same_arithmetic=False,
            rounds=3,
        )
