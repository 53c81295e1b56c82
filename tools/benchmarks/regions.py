"""RoI max pooling, and the whole of multipath-vgg16, on random proposals."""

import hashlib
from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from benchmarks.comparing import DEVICE, ON_GPU, OUR_DTYPE, Comparison, Ours
from benchmarks.materials import Materials
from benchmarks.plain import plain
from benchmarks.scoring import Truth
from benchmarks.sides import Job
from mmdet.registry import MODELS
from torch import Tensor

from mmunified.data.images import read_image
from mmunified.deploy.fast import fastest
from mmunified.deploy.pipeline import Pipeline
from mmunified.deploy.predictor import run
from mmunified.host.memory import keep_freed_memory
from mmunified.host.precision import autocast
from mmunified.ops.roi_pool import roi_max_pool
from mmunified.workflows.settings import drop_pretrained, set_size
from mmunified.workflows.zoo import load_config

_WIDTHS = {4: 256, 8: 512, 16: 512}
_STRIDES_OF_REGION = {1: (16, 8, 4), 1.5: (16, 8, 4), 2: (16, 8), 4: (16,)}


def _proposals(count: int, height: int, width: int) -> Tensor:
    """Their sides run from 24 to 600 pixels, evenly on a log scale."""
    generator, limits = torch.Generator().manual_seed(0), torch.tensor([width, height])
    size = 24 * 25 ** torch.rand(count, 1, generator=generator)
    aspect = 2 ** (torch.rand(count, 1, generator=generator) - 0.5)
    sides = torch.cat([size * aspect, size / aspect], 1).minimum(limits)
    low = (limits - sides) * torch.rand(count, 2, generator=generator)
    return torch.cat([low, low + sides], 1)


def _pooling(count: int, backward: bool, ours: bool) -> Job:
    """Each side gets its own layout: channels first for torchvision, and last for ours."""
    pool = roi_max_pool if ours else torchvision.ops.roi_pool
    layout = torch.channels_last if ours else torch.contiguous_format
    if ours:
        keep_freed_memory()  # as when we train or predict
    boxes = _proposals(count, 800, 1000)
    centre, half = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    maps, upstream = {}, {}
    for stride, width in _WIDTHS.items():
        x = torch.randn(1, width, 800 // stride, 1000 // stride).relu()
        maps[stride] = x.contiguous(memory_format=layout).requires_grad_(backward)
        upstream[stride] = torch.randn(count, width, 7, 7).contiguous(memory_format=layout)

    def work() -> Iterator[Tensor]:
        for region, strides in _STRIDES_OF_REGION.items():
            rois = F.pad(torch.cat([centre - region * half, centre + region * half], 1), (1, 0))
            for stride in strides:
                pooled = pool(maps[stride], rois, 7, 1 / stride)
                yield pooled.detach()
                if backward:
                    yield from torch.autograd.grad(pooled, maps[stride], upstream[stride])

    return Job(
        lambda: list(work()),
        lambda: [hashlib.sha256(x.contiguous().numpy()).digest() for x in work()],
    )


def pooling(given: Materials) -> Iterator[Comparison]:
    """On a GPU we call torchvision's kernel."""
    for backward in () if ON_GPU else (False, True):
        for count in (64, 400):
            yield Comparison(
                f"RoI max pooling{', with backward' * backward}, {count} proposals",
                "torchvision",
                partial(_pooling, count, backward, False),
                [Ours(partial(_pooling, count, backward, True), target=20)],
                lambda theirs, ours: "Identical" if theirs == ours else "Not identical",
                rounds=3,
            )


def _vgg16(path: str, size: int, count: int, dtype: torch.dtype | None = None) -> Job:
    """Ours, or with a ``dtype`` the plain build."""
    cfg = load_config("multipath-vgg16")
    drop_pretrained(cfg)
    set_size(cfg, size)
    model, pipeline = MODELS.build(cfg.model), Pipeline(cfg)
    model.backbone.init_weights()
    model = (plain if dtype else fastest)(model.to(DEVICE).eval())
    image = cv2.resize(read_image(path), (size, size * 4 // 5))
    boxes, found = _proposals(count, *image.shape[:2]).numpy(), []

    def work() -> None:
        with autocast(DEVICE, dtype or torch.float32):
            found[:] = run(model, [pipeline(image, iter([boxes]))])

    return Job(work, lambda: found[0].pred_instances.scores.cpu().numpy())


def vgg16(given: Materials) -> Iterator[Comparison]:
    for size, count in ((500, 100), (1000, 400)):
        side = partial(_vgg16, Truth(given.coco, "val", 1).paths[0], size, count)
        yield Comparison(
            f"`multipath-vgg16`, {count} proposals at {size}",
            "Plain, from stock operations",
            side,
            [Ours(side, OUR_DTYPE, 3 if ON_GPU else 2)],
            lambda theirs, ours: f"Seeded: scores within {np.abs(ours / theirs - 1).max():.1%}",
            rounds=3,
        )
