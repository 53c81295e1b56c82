"""`mmunified check`: what a data set holds, what is wrong with it, and a picture of its labels."""

import random
from pathlib import Path
from typing import Any

import numpy as np

from mmunified.data import LabelledData, read_data
from mmunified.data.images import read_image
from mmunified.data.records import Sample
from mmunified.workflows.drawing import contact_sheet, draw_boxes, fit_to_cell, write_image

PICTURED_IMAGES = 12


def check(source: Path | str, out: Path, seed: int = 0) -> dict[str, Any]:
    """`read_data`'s summary with its `report`, and the path of a `picture` written under `out`."""
    data = read_data(source, seed=seed)
    picture = Path(out) / "labels.jpg"
    cells = [_draw(sample, data) for sample in _choose(data.split("all"), seed)]
    write_image(picture, contact_sheet(cells))
    return data.summary() | {"report": data.report(), "picture": str(picture)}


def _choose(samples: list[Sample], seed: int) -> list[Sample]:
    """Random samples, those that show another class first."""
    shown: set[int] = set()
    novel: list[Sample] = []
    rest: list[Sample] = []
    for sample in random.Random(seed).sample(samples, len(samples)):
        labels = set(sample.labels())
        (rest if labels <= shown else novel).append(sample)
        shown |= labels
    return (novel + rest)[:PICTURED_IMAGES]


def _draw(sample: Sample, data: LabelledData) -> np.ndarray:
    image = fit_to_cell(read_image(sample.path))
    scale = [image.shape[1] / sample.width, image.shape[0] / sample.height] * 2
    return draw_boxes(
        image, sample.instances["bbox"] * scale, sample.instances["label"], data.classes
    )
