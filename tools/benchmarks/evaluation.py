"""COCO evaluation of random detections in 80 classes, seven in each image near an object."""

from collections.abc import Iterator
from functools import partial

import torch
from benchmarks.comparing import Comparison, Ours
from benchmarks.materials import Materials
from benchmarks.sides import Job
from mmdet.evaluation import CocoMetric

from mmunified.engine import FastCocoMetric


def _sample(image: int) -> dict:
    boxes, labels = (torch.rand(300, 2, 2) * 300).cumsum(1).flatten(1), torch.randint(80, (300,))
    truth = zip((boxes[:7] + 10 * torch.rand(7, 4)).tolist(), labels.tolist(), strict=False)
    return dict(
        img_id=image,
        ori_shape=(640, 640),
        instances=[dict(bbox=box, bbox_label=label) for box, label in truth],
        pred_instances=dict(bboxes=boxes, labels=labels, scores=torch.rand(300)),
    )


def _evaluating(kind: type, images: int) -> Job:
    samples, scores = list(map(_sample, range(images))), {}

    def work() -> None:
        metric = kind()
        metric.dataset_meta = {"classes": [str(label) for label in range(80)]}
        metric.process({}, samples)
        scores.update(metric.evaluate(images))

    # CocoMetric rounds.
    return Job(work, lambda: {name: round(value, 3) for name, value in scores.items()})


def coco(given: Materials) -> Iterator[Comparison]:
    for images in (500, 5000):
        yield Comparison(
            f"COCO evaluation, {images:,} images with 300 detections",
            "mmdet's `CocoMetric`",
            partial(_evaluating, CocoMetric, images),
            [Ours(partial(_evaluating, FastCocoMetric, images), target=20)],
            lambda theirs, ours: "Same numbers" if theirs == ours else f"{theirs} → {ours}",
            rounds=2,
            warm_ups=0,
        )
