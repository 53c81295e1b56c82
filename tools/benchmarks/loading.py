"""One loader worker making mosaics."""

import itertools
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import torch
from benchmarks import ultralytics_peer
from benchmarks.comparing import Comparison, Ours
from benchmarks.materials import Materials
from benchmarks.sides import Job
from mmdet.registry import DATASETS
from torch.utils.data import DataLoader

from mmunified.host.memory import keep_freed_memory
from mmunified.workflows.own_data import use_data
from mmunified.workflows.settings import set_size
from mmunified.workflows.zoo import load_config

_MOSAICS = 128  # in a round
_WAYS = {
    "": {},
    "not cached": {"cache_megabytes": 0, "mix_batches": False},
    "not cached, `mix_batches`": {"cache_megabytes": 0, "mix_batches": True},
}


def stock_mosaics(ours: dict) -> dict:
    """mmdet's counterpart of a ``MosaicDataset``."""
    size, scale = ours["size"], ours["scale"]
    affine = dict(max_rotate_degree=0, max_shear_degree=0, border=(-size // 2,) * 2)
    loading = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
    mixing = [
        dict(type="Mosaic", img_scale=(size, size)),
        dict(type="RandomAffine", scaling_ratio_range=(1 - scale, 1 + scale), **affine),
        dict(type="YOLOXHSVRandomAug"),
        dict(type="RandomFlip", prob=0.5),
        dict(type="PackDetInputs"),
    ]
    images = {**ours["dataset"], "pipeline": loading}
    return dict(type="MultiImageMixDataset", dataset=images, pipeline=mixing)


def _mosaics(data: Path, size: int, changes: dict | None) -> Job:
    """Ours with some ``changes``, or else mmdet's."""
    cv2.setNumThreads(0)  # as in a worker
    torch.set_num_threads(1)
    cfg = load_config("yolor-tiny")
    set_size(cfg, size)
    use_data(cfg, data)
    settings = cfg.train_dataloader.dataset
    if changes is not None:
        keep_freed_memory()  # as in any run of ours
    dataset = DATASETS.build(stock_mosaics(settings) if changes is None else settings | changes)
    order = itertools.cycle(range(len(dataset)))
    size = cfg.train_dataloader.batch_size
    batches = iter(DataLoader(dataset, size, sampler=order, collate_fn=list))
    return Job(lambda: all(itertools.islice(batches, _MOSAICS // size)))


def _ultralytics(given: Materials, index: Path, size: int) -> Job:
    start = ultralytics_peer.start(given, ultralytics_peer.SERVE_MOSAICS, index, size, _MOSAICS)
    peer = subprocess.Popen(**start, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def work() -> None:
        print(file=peer.stdin, flush=True)
        next(line for line in peer.stdout if line == "done\n")

    return Job(work, peer.kill, peer.pid)


def mosaics(given: Materials) -> Iterator[Comparison]:
    for data, size in ((given.data, 320), (given.coco, 640)):
        peers = [("mmdet's Mosaic, RandomAffine and HSV", partial(_mosaics, data, size, None), 3)]
        if given.peer_python:
            side = partial(_ultralytics, given, given.yolo_layout(data), size)
            peers.append(("Ultralytics' loader", side, 1.5))
        for beside, peer, target in peers:
            ours = [
                Ours(partial(_mosaics, data, size, changes), None, target, label)
                for label, changes in _WAYS.items()
            ]
            yield Comparison(f"{_MOSAICS} mosaics at {size}", beside, peer, ours, warm_ups=2)
