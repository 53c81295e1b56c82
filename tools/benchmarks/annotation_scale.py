"""A COCO file of 120,000 images and 900,000 boxes, beside one of a tenth of that.

The images are 64 pixels wide, so the figures are those of the annotations and not of decoding. Most
are hard links, because deleting 120,000 files takes minutes on some disks.
"""

import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
from benchmarks.growth import measure
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope

from mmunified.host.configs import config_root
from mmunified.workflows.own_data import use_data

SIZES = 12_000, 120_000
DISTINCT_IMAGES = 20  # in each split
BOXES_PER_IMAGE, CLASSES, SIDE = 7.5, 80, 64


def write_coco(folder: Path, images: int) -> None:
    """COCO's layout, with one image in 24 for validation."""
    rng = np.random.default_rng(0)
    jpeg = cv2.imencode(".jpg", np.zeros((SIDE, SIDE, 3), np.uint8))[1].tobytes()
    categories = [{"id": n, "name": f"class {n}"} for n in range(CLASSES)]
    (folder / "annotations").mkdir(parents=True)
    for split, ids in ("val", range(images // 24)), ("train", range(images // 24, images)):
        (folder / split).mkdir()
        paths = [folder / split / f"{n:012}.jpg" for n in ids]
        for n, path in zip(ids, paths[:DISTINCT_IMAGES], strict=False):
            path.write_bytes(jpeg[:-2] + b"\xff\xfe\x00\x0e%012d" % n + jpeg[-2:])  # a comment
        for n in range(DISTINCT_IMAGES, len(paths)):
            os.link(paths[n % DISTINCT_IMAGES], paths[n])
        count = round(BOXES_PER_IMAGE * len(ids))
        columns = (
            rng.integers(ids.start, ids.stop, count).tolist(),
            rng.integers(CLASSES, size=count).tolist(),
            rng.uniform(2, SIDE / 2, (count, 4)).round(2).tolist(),
        )
        annotations = [
            dict(id=n, image_id=image, category_id=label, bbox=box, area=box[2] * box[3], iscrowd=0)
            for n, (image, label, box) in enumerate(zip(*columns, strict=True))
        ]
        listed = [dict(id=n, file_name=f"{n:012}.jpg", width=SIDE, height=SIDE) for n in ids]
        document = dict(images=listed, annotations=annotations, categories=categories)
        (folder / f"annotations/instances_{split}.json").write_text(json.dumps(document))
    time.sleep(2)  # Files any younger are not trusted to stay as they are, and are read again.


def start_training(source: Path) -> list:
    """What `mim train` does with a *_custom.py config before its first step."""
    os.environ["XDG_CACHE_HOME"] = str(source.with_name("cache"))  # No image is known yet.
    MMLogger.get_instance("quiet", log_level="WARNING")
    init_default_scope("mmdet")
    cfg = Config.fromfile(config_root() / "yolor/yolor-tiny_coco.py", format_python_code=False)
    use_data(cfg, source)
    return [DATASETS.build(one.dataset) for one in (cfg.train_dataloader, cfg.val_dataloader)]


def worker_figures(look_up: Callable[[int], Any], count: int) -> tuple[float, float]:
    """The seconds and private MB of a forked worker that looks up every image's annotations."""
    context = multiprocessing.get_context("fork")
    figures = context.Array("d", 2)

    def epoch() -> None:
        start = time.perf_counter()
        for index in range(count):
            look_up(index)
        figures[:] = time.perf_counter() - start, psutil.Process().memory_full_info().uss / 2**20

    worker = context.Process(target=epoch)
    worker.start()
    worker.join()
    return figures[0], figures[1]


def _starting(folder: Path, images: int) -> Callable[[], object]:
    return partial(start_training, folder / str(images))


def _loading(folder: Path, images: int) -> Callable[[], object]:
    source = folder / str(images)
    mosaics = start_training(source)[0]
    boxes, plain = (
        dict(type=t, source=str(source)) for t in ("FolderDataset", "ImageFolderDataset")
    )
    unit = DATASETS.build(dict(type="MultiTaskDataset", tasks=dict(detection=boxes)))
    cpc = DATASETS.build(dict(type="ResizedDataset", dataset=plain, size=SIDE))
    look_ups = {
        "YOLOR": mosaics.get_data_info,
        "UniT": unit.tasks["detection"].get_data_info,
        "CPC": cpc.images.paths.__getitem__,
    }
    figures = {name: worker_figures(one, len(mosaics)) for name, one in look_ups.items()}
    return partial((folder / f"{images}.json").write_text, json.dumps(figures))


def rows(folder: Path) -> Iterator[list[str]]:
    """The MB of a worker are its private ones: those that it does not share with the trainer."""
    jobs: dict[str, list[str]] = {}
    for images in SIZES:
        write_coco(folder / str(images), images)
        figures = {"Start training on a COCO file": measure(partial(_starting, folder), images)}
        measure(partial(_loading, folder), images)
        for name, pair in json.loads((folder / f"{images}.json").read_text()).items():
            figures[f"A {name} loader worker's annotations for an epoch (private MB)"] = pair
        size = f"{images:,} images, {round(BOXES_PER_IMAGE * images):,} boxes"
        for job, (seconds, megabytes) in figures.items():
            jobs.setdefault(job, [job]).extend([size, f"{seconds:.2f}", f"{megabytes:,.0f}"])
    yield from jobs.values()
