"""Times YOLOR's training step, loader and evaluator beside the plain or stock way, interleaved.

    python tools/benchmark_step.py [--models yolor-tiny yolor-csp] [--batch-size 8]

Uses a GPU if there is one. Weights are seeded, and the images are generated.
"""

import argparse
import contextlib
import copy
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from mmdet.evaluation import CocoMetric
from mmdet.registry import DATASETS, MODELS
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope

from mmunified.data.synthetic import write_shapes
from mmunified.engine import FastCocoMetric
from mmunified.workflows.own_data import use_data
from mmunified.workflows.zoo import load_config

Work = Callable[[], object]


def compare(name: str, beside: str, theirs: Work, ours: Work, rounds: int) -> str:
    """A table row: median milliseconds of each, and the median and range of the ratio."""
    times: list[list[float]] = [[], []]
    for _ in range(rounds + 1):
        for record, work in zip(times, (theirs, ours), strict=True):
            start = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                work()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            record.append(1000 * (time.perf_counter() - start))
    slow, fast = np.array(times)[:, 1:]  # The first round warms up.
    ratios = slow / fast
    spread = f"{statistics.median(ratios):.1f}x ({ratios.min():.1f} to {ratios.max():.1f})"
    return f"| {name} | {beside} | {np.median(slow):.0f} | {np.median(fast):.0f} | {spread} |"


def training_rows(name: str, data: Path, batch_size: int, rounds: int) -> Iterator[str]:
    cfg = load_config(name)
    use_data(cfg, data)
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    batch = pseudo_collate([dataset[index % len(dataset)] for index in range(batch_size)])
    cfg.optim_wrapper.optimizer.lr = 0.0
    ours = MODELS.build(cfg.model).to(get_device())
    plain = copy.deepcopy(ours).to(memory_format=torch.contiguous_format)
    plain.extract_feat = lambda images: plain.neck(plain.backbone(images))
    our_wrapper = build_optim_wrapper(ours, cfg.optim_wrapper)
    plain_wrapper = build_optim_wrapper(plain, {**cfg.optim_wrapper, "dtype": "float32"})
    precision = str(our_wrapper.cast_dtype).removeprefix("torch.")
    yield compare(
        f"{name} training step, {batch_size} images at {dataset.size}, {precision}",
        "float32, channels first",
        lambda: plain.train_step(batch, plain_wrapper),
        lambda: ours.train_step(batch, our_wrapper),
        rounds,
    )

    size, wrapped = dataset.size, cfg.train_dataloader.dataset.dataset
    loading = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
    mixing = [
        dict(type="Mosaic", img_scale=(size, size)),
        dict(
            type="RandomAffine", max_rotate_degree=0, max_shear_degree=0, border=(-size // 2,) * 2
        ),
        dict(type="YOLOXHSVRandomAug"),
        dict(type="RandomFlip", prob=0.5),
        dict(type="PackDetInputs"),
    ]
    stock = dict(
        type="MultiImageMixDataset", dataset={**wrapped, "pipeline": loading}, pipeline=mixing
    )
    stock = DATASETS.build(stock)
    uncached = DATASETS.build({**cfg.train_dataloader.dataset, "cache_megabytes": 0})
    for label, mosaics in (("cached", dataset), ("not cached", uncached)):
        yield compare(
            f"32 mosaics at {size}, {label}",
            "mmdet's Mosaic, RandomAffine and HSV",
            lambda: [stock[index] for index in range(32)],
            lambda mosaics=mosaics: [mosaics[index] for index in range(32)],
            rounds,
        )


def evaluation_row(images: int) -> str:
    torch.manual_seed(0)
    samples = []
    for image in range(images):
        boxes = (torch.rand(300, 2, 2) * 300).cumsum(1).flatten(1)
        labels = torch.randint(80, (300,))
        truth = zip((boxes[:7] + 10 * torch.rand(7, 4)).tolist(), labels.tolist(), strict=False)
        samples.append(
            dict(
                img_id=image,
                ori_shape=(640, 640),
                instances=[dict(bbox=box, bbox_label=label) for box, label in truth],
                pred_instances=dict(bboxes=boxes, labels=labels, scores=torch.rand(300)),
            )
        )
    scores = []

    def evaluate(kind: type) -> None:
        metric = kind()
        metric.dataset_meta = {"classes": [str(label) for label in range(80)]}
        metric.process({}, samples)
        scores.append(round(metric.evaluate(images)["coco/bbox_mAP"], 3))

    name = f"COCO evaluation, {images} images with 300 detections"
    row = compare(
        name,
        "mmdet's CocoMetric",
        lambda: evaluate(CocoMetric),
        lambda: evaluate(FastCocoMetric),
        2,
    )
    assert len(set(scores)) == 1, scores
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=["yolor-tiny"])
    parser.add_argument("--data", type=Path, help="in place of generated images")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--evaluated-images", type=int, default=500)
    arguments = parser.parse_args()
    init_default_scope("mmdet")
    MMLogger.get_instance("benchmark", log_level="ERROR")
    print("| Work | Beside | Theirs, ms | Ours, ms | Ratio (range) |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_shapes(Path(folder), {"train": 32, "val": 1}, size=640)
        for name in arguments.models:
            data = arguments.data or Path(folder)
            for row in training_rows(name, data, arguments.batch_size, arguments.rounds):
                print(row, flush=True)
    print(evaluation_row(arguments.evaluated_images))


if __name__ == "__main__":
    main()
