"""Trains unit-lite on BCCD and four GLUE tasks: jointly, alone, and with plain transformers.

    python tools/learn_unit.py --bccd FOLDER --glue FOLDER [--runs joint alone plain]

Each task gets the same number of passes over the same rows in every run. The last weights are
scored: BCCD on its test split, and GLUE on dev. Plain fine-tuning gets the best of two rates.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import torch
from mmdet.registry import DATASETS
from mmengine.config import DictAction

from mmunified.host.runner import quiet_runner
from mmunified.unit import detection_task, published_tasks, use_tasks
from mmunified.unit.tasks import TaskSetup
from mmunified.workflows.settings import limit_workers, merge_options
from mmunified.workflows.zoo import load_config

TEXT_TASKS = ("sst2", "qnli", "qqp", "mnli")
PASSES = dict(bccd=15, sst2=3, qnli=3, qqp=3, mnli=3)
IMAGE_BATCH, TEXT_BATCH = 4, 32
PLAIN_RATES = (1e-4, 3e-4)
Scores = dict[str, float]


def setups(bccd: Path, glue: Path, passes: dict[str, int]) -> dict[str, TaskSetup]:
    """The tasks, each with its number of steps as its ratio."""
    tasks = {"bccd": detection_task(bccd), **published_tasks(**dict.fromkeys(TEXT_TASKS, 1))}
    for name, task in tasks.items():
        batch = TEXT_BATCH if name in TEXT_TASKS else IMAGE_BATCH
        for dataset in task.data if name in TEXT_TASKS else ():
            dataset.update(root=str(glue), split=dataset["split"].replace("mismatched", "matched"))
        task.ratio = passes[name] * math.ceil(len(DATASETS.build(task.data[0])) / batch)
    return tasks


def train_unit(tasks: dict[str, TaskSetup], seed: int, options: dict | None) -> Scores:
    cfg, steps = load_config("unit-lite"), int(sum(task.ratio for task in tasks.values()))
    use_tasks(cfg, steps, **tasks)
    limit_workers(cfg)
    cfg.train_cfg.val_interval, cfg.randomness = steps, {"seed": seed}
    merge_options(cfg, options)
    with tempfile.TemporaryDirectory() as cfg.work_dir, quiet_runner(cfg) as runner:
        runner.train()
        found = runner.test()
    return {name: found.get(f"{name}/accuracy", found.get(f"{name}/bbox_mAP_50")) for name in tasks}


def train_plain(task: TaskSetup, rate: float, seed: int) -> float:
    """The recipe of transformers' Trainer: AdamW, a linear decay, and clipping at 1."""
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(seed)
    name = load_config("unit-lite").model.text_encoder.name
    train, dev = (DATASETS.build(dataset) for dataset in task.data[:2])
    tokeniser = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(train.metainfo["classes"])
    ).train()

    def batches(dataset, order):
        for indices in order.split(TEXT_BATCH):
            rows = [dataset.get_data_info(index) for index in indices.tolist()]
            texts = map(list, zip(*(row["text"] for row in rows), strict=True))
            tokens = tokeniser(
                *texts, padding=True, truncation=True, max_length=128, return_tensors="pt"
            )
            yield tokens, torch.tensor([row["truth"] for row in rows])

    optimiser = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, 0, task.ratio)
    for _ in range(task.ratio // math.ceil(len(train) / TEXT_BATCH)):
        for tokens, labels in batches(train, torch.randperm(len(train))):
            model(**tokens, labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
    model.eval()
    with torch.no_grad():
        tested = batches(dev, torch.arange(len(dev)))
        right = sum(int((model(**x).logits.argmax(1) == y).sum()) for x, y in tested)
    return right / len(dev)


def run(kind: str, tasks: dict[str, TaskSetup], seed: int, options: dict | None) -> Scores:
    if kind == "joint":
        return train_unit(tasks, seed, options)
    if kind == "alone":
        return {name: train_unit({name: tasks[name]}, seed, options)[name] for name in tasks}
    texts = {name: task for name, task in tasks.items() if name in TEXT_TASKS}
    return {n: max(train_plain(t, rate, seed) for rate in PLAIN_RATES) for n, t in texts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bccd", type=Path, required=True)
    parser.add_argument("--glue", type=Path, required=True, help="holds SST-2, QNLI, QQP and MNLI")
    kinds, names = ["joint", "alone", "plain"], ["bccd", *TEXT_TASKS]
    parser.add_argument("--runs", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--tasks", nargs="+", choices=names, default=names)
    parser.add_argument("--passes", nargs="+", action=DictAction, default={}, help="as in qnli=6")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cfg-options", nargs="+", action=DictAction)
    arguments = parser.parse_args()
    every = setups(arguments.bccd, arguments.glue, PASSES | arguments.passes)
    tasks = {name: every[name] for name in arguments.tasks}
    print(f"| Run | {' | '.join(tasks)} | CPU seconds |\n{'|---' * (len(tasks) + 2)}|")
    for kind in arguments.runs:
        start = time.process_time()
        scores = run(kind, tasks, arguments.seed, arguments.cfg_options)
        cells = [f"{scores[name]:.3f}" if name in scores else "" for name in tasks]
        print(f"| {kind} | {' | '.join(cells)} | {time.process_time() - start:.0f} |", flush=True)


if __name__ == "__main__":
    main()
