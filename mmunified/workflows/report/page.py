"""The report as one HTML file, which needs no network and no script."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmunified.engine.coco_metric import headlines
from mmunified.engine.curves import Curves
from mmunified.errors import UserError
from mmunified.workflows.report import pictures
from mmunified.workflows.report.analysis import Analysis
from mmunified.workflows.report.matching import IOU, NOTHING
from mmunified.workflows.writing import writing_to

WORST_IMAGES = 12
MATRIX_CLASSES = 20
LISTED_CONFUSIONS = 15


def report_path(out: str | Path | None, checkpoint: Path, split: str) -> Path:
    """``out`` if it is an HTML file; else a new name in that folder, or beside the checkpoint."""
    if out is None:
        out = checkpoint.parent if os.access(checkpoint.parent, os.W_OK) else Path()
    path = Path(out).absolute()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        stem = f"{checkpoint.stem}-{split}"
        names = (path / f"{stem}{f'-{n}' if n > 1 else ''}.html" for n in count(1))
        path = next(name for name in names if not os.path.lexists(name))
    with writing_to(path):  # Better to know before the test than after it.
        if not os.access(path.parent, os.W_OK):
            raise UserError(f"Cannot write in {path.parent}. Choose another --out")
    return path


def write_report(
    path: Path, facts: dict, result: dict, analysis: Analysis | None, curves: Curves
) -> None:
    """Writes the page. Whatever a run does not have is left out.

    Args:
        facts: What was tested, for the page's head.
        result: Of ``evaluate``.
    """
    # Every value is escaped, so class and file names stay text.
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    text = templates.get_template("page.html").render(
        result,
        facts=facts,
        headline=headlines(result["metrics"]),
        curves={name: pictures.chart(partial(curves.draw, name)) for name in curves.panels()},
        errors=analysis and _errors(analysis, result["per_class"]),
    )
    with writing_to(path):
        path.write_text(text, "utf-8", errors="replace")  # A file name need not be UTF-8.


def _errors(analysis: Analysis, ap: dict[str, dict]) -> dict:
    rows = [row | {"ap": ap.get(row["name"], {})} for row in analysis.per_class()]
    present = [row for row in rows if row["f1"] is not None]
    confusion, names = analysis.confusion(), analysis.classes
    mixed_up = [
        (names[truth], names[label], number)
        for (truth, label), number in confusion.most_common()
        if truth != label and NOTHING not in (truth, label)
    ]
    drawings = (pictures.draw_thresholds, pictures.draw_precision_recall)
    return {
        "iou": IOU,
        "threshold": analysis.threshold,
        "charts": [pictures.chart(partial(draw, analysis)) for draw in drawings],
        "classes": sorted(present, key=lambda row: -row["false"] - row["missed"]),
        "absent": len(rows) - len(present),
        "matrix": _matrix(confusion, names),
        "mixed_up": mixed_up[:LISTED_CONFUSIONS],
        "worst": [pictures.error_picture(analysis, one) for one in analysis.worst(WORST_IMAGES)],
        "colours": pictures.COLOURS,
    }


def _matrix(confusion: Counter[tuple[int, int]], classes: Sequence[str]) -> dict:
    """The classes with most errors, then the others in one line if there are any, then nothing."""
    errors: Counter[int] = Counter()
    for (truth, label), number in confusion.items():
        for one in {truth, label} - {NOTHING}:
            errors[one] += number * (truth != label)
    shown = sorted(label for label, _ in errors.most_common(MATRIX_CLASSES))
    others = len(errors) - len(shown)
    names = [classes[label] for label in shown] + [f"{others:,} others"] * bool(others)
    place = {label: index for index, label in enumerate(shown)} | {NOTHING: len(names)}
    cells = [[0] * (len(names) + 1) for _ in range(len(names) + 1)]
    for (truth, label), number in confusion.items():
        cells[place.get(truth, len(shown))][place.get(label, len(shown))] += number
    return {"names": names, "cells": cells, "shown": len(shown)}
