"""YOLOR, MultiPath and UniT from files to boxes, one image at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from benchmarks.comparing import DEVICE, ON_GPU, OUR_DTYPE, PEER_DTYPE, Comparison, Ours
from benchmarks.materials import Materials
from benchmarks.plain import plain
from benchmarks.scoring import Truth, as_result
from benchmarks.sides import Job
from mmdet.apis import inference_detector, init_detector
from PIL import Image

from mmunified import load
from mmunified.deploy import Predictor
from mmunified.deploy.stored import StoredModel
from mmunified.host.precision import autocast
from mmunified.workflows.settings import set_size

_LOWEST = 0.001  # AP needs every detection, and so the peers get no cheaper work than we do.
_DETR_IMAGES = 48


def _job(predict: Callable[[str], dict], paths: list[str], timed: int, scored: bool = True) -> Job:
    return Job(
        lambda: [predict(path) for path in paths[:timed]],
        lambda: [predict(path) for path in paths * scored],
    )


def _stored(checkpoint: Path, size: int) -> StoredModel:
    stored = StoredModel.read(checkpoint)
    set_size(stored.cfg, size)
    return stored


def _ours(checkpoint: Path, size: int, paths: list[str], timed: int) -> Job:
    return _job(partial(Predictor(_stored(checkpoint, size)), score=_LOWEST), paths, timed)


def _exported(export: Path, paths: list[str], timed: int) -> Job:
    return _job(partial(load(export), score=_LOWEST), paths, timed)


def _through_mmdet(
    checkpoint: Path, size: int, paths: list[str], timed: int, dtype: torch.dtype
) -> Job:
    stored = _stored(checkpoint, size)
    model = plain(init_detector(stored.cfg, str(checkpoint), "coco", DEVICE.type))

    def predict(path: str) -> dict:
        with autocast(DEVICE, dtype):
            found = inference_detector(model, path).pred_instances
        names = [stored.classes[label] for label in found.labels.tolist()]
        return as_result(found.bboxes, found.scores, names)

    return _job(predict, paths, timed, dtype == PEER_DTYPE)


def _through_transformers(
    source: str, size: int, paths: list[str], timed: int, dtype: torch.dtype
) -> Job:
    from transformers import AutoImageProcessor, DetrForObjectDetection

    sides = {"shortest_edge": round(800 * size / 1333), "longest_edge": size}
    processor = AutoImageProcessor.from_pretrained(source, size=sides)
    model = DetrForObjectDetection.from_pretrained(source).to(DEVICE).eval()

    @torch.no_grad()
    def predict(path: str) -> dict:
        image = Image.open(path).convert("RGB")
        with autocast(DEVICE, dtype):
            outputs = model(**processor(image, return_tensors="pt").to(DEVICE))
        outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
        (found,) = processor.post_process_object_detection(outputs, _LOWEST, [image.size[::-1]])
        names = [model.config.id2label[label] for label in found["labels"].tolist()]
        return as_result(found["boxes"], found["scores"], names)

    return _job(predict, paths, timed, dtype == PEER_DTYPE)


def _our_sides(arguments: tuple, dtype: torch.dtype, cpu_target: float) -> list[Ours]:
    return [Ours(partial(_ours, *arguments), dtype, 3 if ON_GPU else cpu_target)]


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count} files"


def _on_sheets(
    given: Materials, name: str, size: int, timed: int, dtype: torch.dtype, target: float
) -> tuple[Comparison, Truth]:
    truth = Truth(given.sheets(size), "test")
    arguments = given.weights(name), size, truth.paths, timed
    return Comparison(
        f"`{name}`, {_files(timed)} at {size}",
        "Plain, by `inference_detector`",
        partial(_through_mmdet, *arguments),
        _our_sides(arguments, dtype, target),
        truth.compare,
    ), truth


def yolor(name: str, files_by_size: dict[int, int], given: Materials) -> Iterator[Comparison]:
    for size, timed in files_by_size.items():
        comparison, truth = _on_sheets(given, name, size, timed, OUR_DTYPE, 2.5)
        if not ON_GPU:
            side = partial(_exported, given.int8(name, size), truth.paths, timed)
            comparison.ours.append(Ours(side, torch.int8, 4, "OpenVINO"))
        yield comparison


def multipath(given: Materials) -> Iterator[Comparison]:
    for size in (320, 640):
        yield _on_sheets(given, "multipath-lite", size, 4, torch.float32, 2)[0]


def detr(given: Materials) -> Iterator[Comparison]:
    (source, checkpoint), truth = given.detr(), Truth(given.coco, "val", _DETR_IMAGES)
    for size in (800, 1333):
        arguments = size, truth.paths, 2
        yield Comparison(
            f"UniT as DETR, 2 files at {round(800 * size / 1333)}",
            "transformers' DETR",
            partial(_through_transformers, source, *arguments),
            _our_sides((checkpoint, *arguments), OUR_DTYPE, 2),
            truth.compare,
        )
