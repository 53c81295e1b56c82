"""Times ours beside each peer, interleaved, and writes the tables of docs/benchmarks.md.

    python tools/benchmark.py --data bccd --coco coco --unlabelled cifar10 --out OUT [SUITE ...]

It needs Linux and a quiet machine, and uses a GPU if there is one. Trained weights, exports and
each suite's latest rows are kept in OUT, and OUT/benchmark.md has all the tables.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from benchmarks import (
    annotation_scale,
    comparing,
    evaluation,
    growth,
    loading,
    model_scale,
    prediction,
    processes,
    questions,
    regions,
    training,
)
from benchmarks.materials import Materials
from mmengine.logging import MMLogger

from mmunified.ops.cuda_graphs import GRAPHS_VARIABLE

DOCS = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
CPU_KIND = " without BF16" if torch.float32 == comparing.OUR_DTYPE else ""
MACHINE_KIND = " on a GPU" if comparing.ON_GPU else CPU_KIND
Suite = Callable[[Materials], Iterator[list[str]]]


def compared(comparisons: Callable[[Materials], Iterator[comparing.Comparison]]) -> Suite:
    # Listing them first trains and exports all that they need, before anything is timed.
    return lambda given: (row for one in list(comparisons(given)) for row in one.rows())


def in_scratch(rows: Callable[[Path], Iterator[list[str]]]) -> Suite:
    def suite(given: Materials) -> Iterator[list[str]]:
        with tempfile.TemporaryDirectory(dir=given.out) as folder:
            yield from rows(Path(folder))

    return suite


def machine(given: Materials) -> Iterator[list[str]]:
    (processor, *_) = re.findall("model name.*: (.*)", Path("/proc/cpuinfo").read_text()) or [""]
    name = f"{processor}, {torch.get_num_threads()} threads"
    dtypes = comparing.RATED_DTYPES
    rates = [f"{comparing.SHORT_NAMES[d]} {comparing.product_rate(d) / 1e9:,.0f}" for d in dtypes]
    yield [
        torch.cuda.get_device_name() if comparing.ON_GPU else name,
        torch.__version__,
        ", ".join(rates),
    ]


# Each table's header and suites.
TABLES: dict[str, tuple[list[str], dict[str, Suite]]] = {
    "machine": (["Hardware", "PyTorch", "Matrix product, GOP/s"], {"machine": machine}),
    "prediction": (
        comparing.HEADER,
        {
            "yolor-csp": compared(partial(prediction.yolor, "yolor-csp", {320: 4, 640: 2})),
            "yolor-p6": compared(partial(prediction.yolor, "yolor-p6", {640: 2, 1280: 1})),
            "multipath": compared(prediction.multipath),
            "vgg16": compared(regions.vgg16),
            "detr": compared(prediction.detr),
            "vqa": compared(questions.vqa),
        },
    ),
    "training": (
        comparing.HEADER,
        {
            "yolor-training": compared(training.yolor),
            "multipath-training": compared(training.multipath),
            "detr-training": compared(training.detr),
            "cpc-training": compared(training.cpc),
        },
    ),
    "parts": (
        comparing.HEADER,
        {
            "mosaics": compared(loading.mosaics),
            "evaluation": compared(evaluation.coco),
            "pooling": compared(regions.pooling),
        },
    ),
    "accuracy": (processes.ACCURACY_HEADER, {"time-to-accuracy": processes.time_to_accuracy}),
    "commands": (processes.START_HEADER, {"commands": processes.commands}),
    "growth": (
        growth.HEADER,
        {"annotations": in_scratch(annotation_scale.rows), "models": in_scratch(model_scale.rows)},
    ),
}
SUITES = {name: suite for _, suites in TABLES.values() for name, suite in suites.items()}


def markdown(header: list[str], rows: list[list[str]]) -> str:
    """Without the columns that no row fills."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = zip(*([name, "---", *cells] for name, *cells in columns), strict=True)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(results: dict[str, list[list[str]]]) -> dict[str, str]:
    return {
        name: markdown(header, rows)
        for name, (header, suites) in TABLES.items()
        if (rows := [row for suite in suites for row in results.get(suite, ())])
    }


def with_tables(page: str, new: dict[str, str]) -> str:
    """Replaces the table that follows each `<!-- NAME -->` for this kind of machine."""
    for name, table in new.items():
        marker = f"<!-- {name}{MACHINE_KIND} -->\n"
        page = re.sub(rf"{marker}(\|.*\n)*", lambda _, text=marker + table: text, page)
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])

    def path(flag: str, summary: str, required: bool = False) -> None:
        parser.add_argument(
            flag, type=lambda p: Path(p).absolute(), required=required, help=summary
        )

    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    path("--data", "labelled images, with train, val and test splits", required=True)
    path("--coco", "COCO, or a part of it (default: --data)")
    path("--unlabelled", "images for CPC (default: --data)")
    path("--out", "the folder to work in", required=True)
    path("--peer-python", "the Python of an environment with Ultralytics, for its rows")
    parser.add_argument("--offline", action="store_true", help="use no pretrained weights")
    parser.add_argument("--docs", action="store_true", help=f"also rewrite the tables in {DOCS}")
    options = vars(parser.parse_args())
    chosen, docs = options.pop("suites") or list(SUITES), options.pop("docs")
    if unknown := set(chosen) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    given = Materials(
        **options | {k: options[k] or options["data"] for k in ("coco", "unlabelled")}
    )

    MMLogger.get_instance("benchmark", log_level="ERROR")
    os.environ["PYTHONWARNINGS"] = "ignore"
    os.environ.setdefault(GRAPHS_VARIABLE, "1")
    given.out.mkdir(parents=True, exist_ok=True)
    store = given.out / "rows.json"
    results = json.loads(store.read_text()) if store.exists() else {}
    for name in dict.fromkeys(["machine", *chosen]):
        results[name] = []
        for row in SUITES[name](given):
            print(" | ".join(row), file=sys.stderr)
            results[name].append(row)
        store.write_text(json.dumps(results, indent=1))
    report = "\n".join(tables(results).values())
    (given.out / "benchmark.md").write_text(report, "utf-8")
    print(report)
    if docs:
        DOCS.write_text(with_tables(DOCS.read_text("utf-8"), tables(results)), "utf-8")


if __name__ == "__main__":
    main()
