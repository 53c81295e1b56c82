"""Trains yolor-tiny with and without implicit knowledge, alone and with each other task.

    python tools/ablate_implicit.py DATA --out OUT

Writes the mean and sample standard deviation over seeds, on DATA's test split, as a table. The last
row scores random predictions, since a few common classes put chance high.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from mmunified.data import LabelledData, read_data
from mmunified.yolor import EmbeddingMetric, ImageLabelMetric
from mmunified.yolor.task_heads import class_counts

NO_KNOWLEDGE = ["model.bbox_head.align=None", "model.bbox_head.refine=None"]
ROWS = [
    ("detection", "no", "yolor-tiny", NO_KNOWLEDGE),
    ("detection", "yes", "yolor-tiny", []),
    *(
        (f"detection and {task}", knowledge, f"yolor-tiny-{task}", options)
        for task in ("labels", "embedding")
        for knowledge, options in (
            ("no", [*NO_KNOWLEDGE, f"model.task_heads.{task}.align=None"]),
            ("yes", ["model.bbox_head.refine=None"]),  # as in the paper: added vectors only
        )
    ),
]
COLUMNS = {
    "AP": "coco/bbox_mAP",
    "AP50": "coco/bbox_mAP_50",
    "AP75": "coco/bbox_mAP_75",
    "Label mAP": "labels/mAP",
    "nDCG@10": "embedding/nDCG@10",
}


def mmunified(*words: object) -> str:
    command = [sys.executable, "-m", "_mmunified_cli", *map(str, words), "--json"]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}  # One run per core is faster than shared threads.
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(row: tuple, seed: int, arguments: argparse.Namespace) -> dict:
    _, knowledge, model, options = row
    out = arguments.out / f"{model}-{knowledge}-{seed}"
    # Only the last epoch is validated, so no run is favoured by its choice of epoch.
    settings = ["--cfg-options", f"train_cfg.val_interval={arguments.epochs}", *options]
    length = ["--epochs", arguments.epochs, "--seed", seed]
    mmunified("train", model, "--data", arguments.data, "--out", out, *length, *settings)
    scores = mmunified("test", out / "best.pth", "--data", arguments.data, "--split", "test")
    return json.loads(scores)["metrics"]


def chance(data: LabelledData, seed: int) -> dict:
    torch.manual_seed(seed)
    labels = [torch.tensor(sample.labels(), dtype=torch.long) for sample in data.split("test")]
    counts = class_counts(labels, len(data.classes))
    vectors = torch.nn.functional.normalize(torch.randn(len(counts), 128))
    return {
        "labels/mAP": ImageLabelMetric().score(torch.rand(counts.shape), counts)["mAP"],
        "embedding/nDCG@10": EmbeddingMetric().score(vectors, counts)["nDCG@10"],
    }


def cell(runs: list[dict], key: str) -> str:
    if key not in runs[0]:
        return ""
    values = [run[key] for run in runs]
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 100), metavar="N")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()

    seeds = range(arguments.seeds)
    at_random = [chance(read_data(arguments.data), seed) for seed in seeds]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = [[pool.submit(measure, row, seed, arguments) for seed in seeds] for row in ROWS]
    lines = [["Tasks", "Implicit knowledge", *COLUMNS], ["---"] * (2 + len(COLUMNS))]
    for row, futures in zip(ROWS, runs, strict=True):
        results = [future.result() for future in futures]
        lines.append([*row[:2], *(cell(results, key) for key in COLUMNS.values())])
    lines.append(["chance", "", *(cell(at_random, key) for key in COLUMNS.values())])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    (arguments.out / "table.md").write_text(table, "utf-8")
    print(table)


if __name__ == "__main__":
    main()
