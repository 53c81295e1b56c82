"""Trains models over several seeds, and tabulates their test results. For the other tools."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

BOX_COLUMNS = {"AP": "coco/bbox_mAP", "AP50": "coco/bbox_mAP_50", "AP75": "coco/bbox_mAP_75"}


class Row(NamedTuple):
    """``cells`` open the row in the table. ``epochs`` replaces the command line's."""

    cells: Sequence[str]
    model: str
    options: Sequence[str] = ()
    epochs: int | None = None


def parse_arguments(description: str, epochs: int | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--out", required=True, type=Path, help="finished runs there are reused")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 100), metavar="N")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    return parser.parse_args()


def _mmunified(*words: object) -> str:
    command = [sys.executable, "-m", "_mmunified_cli", *map(str, words), "--json"]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}  # One run per core is faster than shared threads.
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def _measure(row: Row, seed: int, arguments: argparse.Namespace) -> dict:
    epochs = row.epochs or arguments.epochs
    out = arguments.out / "-".join(map(str, [*row.cells, epochs, seed])).replace(" ", "_")
    scores = out / "test.json"
    if not scores.exists():
        # Only the last epoch is validated, so no run is favoured by its choice of epoch.
        settings = ["--cfg-options", f"train_cfg.val_interval={epochs}", *row.options]
        run = ["--data", arguments.data, "--out", out, "--epochs", epochs, "--seed", seed]
        _mmunified("train", row.model, "--resume", *run, *settings)
        scores.write_text(_mmunified("test", out / "best.pth", *run[:2], "--split", "test"))
    return json.loads(scores.read_text())["metrics"]


def measure(rows: Sequence[Row], arguments: argparse.Namespace) -> list[tuple[Sequence, list]]:
    """Each row's cells, and its test metrics for each seed."""
    with ThreadPoolExecutor(arguments.jobs) as pool:
        seeds = [
            [pool.submit(_measure, row, seed, arguments) for row in rows]
            for seed in range(arguments.seeds)
        ]
    return [(row.cells, [runs[n].result() for runs in seeds]) for n, row in enumerate(rows)]


def _cell(runs: list[dict], key: str) -> str:
    if key not in runs[0]:
        return ""
    values = [run[key] for run in runs]
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"


def report(
    headings: Sequence[str], columns: dict[str, str], results: Sequence[tuple], out: Path
) -> None:
    """Prints, and writes to OUT/table.md, the mean and sample standard deviation over seeds."""
    lines = [[*headings, *columns], ["---"] * (len(headings) + len(columns))]
    lines += [[*cells, *(_cell(runs, key) for key in columns.values())] for cells, runs in results]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    (out / "table.md").write_text(table, "utf-8")
    print(table)
