"""Each family at ten times the usual objects in an image, classes, and frames in a video."""

import json
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import cv2
import numpy as np
import torch
from benchmarks.growth import row
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

import mmunified
from mmunified.workflows.check import check
from mmunified.workflows.drawing import draw_boxes
from mmunified.workflows.evaluate import evaluate
from mmunified.workflows.export import export
from mmunified.workflows.predict import predict
from mmunified.workflows.settings import components, drop_pretrained, set_size
from mmunified.workflows.storing import write_checkpoint
from mmunified.workflows.zoo import load_config

SIDE, IMAGES = 320, 2  # in a batch, and in a data set
USUAL = {"objects": 100, "classes": 120}
FAMILIES = ("yolor-tiny", "multipath-lite", "unit-lite")

Work = Callable[[], object]


class Scene:
    """Images of noise with small boxes, and untrained models that may find as many."""

    def __init__(self, folder: Path, objects: int = 100, classes: int = 120) -> None:
        self.folder, random = folder, np.random.default_rng(0)
        self.names = [f"class {number}" for number in range(classes)]
        self.image = random.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
        corner, sides = (
            random.uniform(0, SIDE - 40, (objects, 2)),
            random.uniform(8, 40, (objects, 2)),
        )
        self.boxes = np.hstack([corner, corner + sides])
        self.labels = random.integers(classes, size=objects)

    def model(self, name: str, options: dict | None = None) -> tuple[Config, torch.nn.Module]:
        cfg = load_config(name)
        cfg.merge_from_dict(options or {})
        drop_pretrained(cfg)
        for part in components(cfg.model):
            part.update({"num_classes": len(self.names)} if "num_classes" in part else {})
            if "score_thr" in part:  # The worst case: every pair of a box and a class competes.
                part.update(score_thr=0, max_per_img=len(self.boxes))
            if part.get("type") == "UniTDetectionHead":
                part["test_cfg"] = {"max_per_img": len(self.boxes)}
        init_default_scope("mmdet")
        torch.manual_seed(0)
        return cfg, MODELS.build(cfg.model)

    def checkpoint(self, name: str, size: int = SIDE, options: dict | None = None) -> Path:
        (cfg, model), path = self.model(name, options), self.folder / "model.pth"
        set_size(cfg, size)
        write_checkpoint(path, cfg, model.state_dict(), {"dataset_meta": {"classes": self.names}})
        return path

    def data(self) -> Path:
        (folder := self.folder / "data").mkdir(parents=True)
        images, boxes = [], []
        for number in range(IMAGES):
            cv2.imwrite(str(folder / f"{number}.jpg"), np.roll(self.image, number, 0))
            images.append(dict(id=number, file_name=f"{number}.jpg", width=SIDE, height=SIDE))
            boxes += [
                dict(image_id=number, category_id=label, bbox=[x1, y1, x2 - x1, y2 - y1])
                for label, (x1, y1, x2, y2) in zip(self.labels.tolist(), self.boxes, strict=True)
            ]
        categories = [dict(id=number, name=name) for number, name in enumerate(self.names)]
        labels = dict(images=images, annotations=boxes, categories=categories)
        (folder / "annotations.json").write_text(json.dumps(labels))
        return folder


def step(name: str, options: dict, scene: Scene) -> Work:
    model = scene.model(name, options)[1].train()
    truth = InstanceData(
        bboxes=torch.tensor(scene.boxes).float(), labels=torch.tensor(scene.labels)
    )
    batch = {
        "inputs": [torch.tensor(scene.image).permute(2, 0, 1)] * IMAGES,
        "data_samples": [
            DetDataSample(metainfo={"img_shape": (SIDE, SIDE)}, gt_instances=truth.clone())
            for _ in range(IMAGES)
        ],
    }

    def work() -> None:
        losses = model(**model.data_preprocessor(batch, True), mode="loss")
        model.parse_losses(losses)[0].backward()

    work()  # The first call prepares kernels.
    return work


def prediction(name: str, scene: Scene) -> Work:
    work = partial(mmunified.load(scene.checkpoint(name), "cpu"), scene.image, score=0)
    work()
    return work


def test(name: str, scene: Scene) -> Work:
    return partial(evaluate, scene.checkpoint(name), scene.data(), "all")


def exporting(name: str, scene: Scene) -> Work:
    return partial(export, scene.checkpoint(name, 128), scene.folder / "model.onnx")


def checking(scene: Scene) -> Work:
    return partial(check, scene.data(), scene.folder)


def drawing(scene: Scene) -> Work:
    scores = np.linspace(0, 1, len(scene.boxes))
    return partial(draw_boxes, scene.image, scene.boxes, scene.labels, scene.names, scores)


def _in_scene(make: Callable[[Scene], Work], folder: Path, grown: str, size: int) -> Work:
    return _quietly(_quietly(partial(make, Scene(folder / str(size), **{grown: size})))())


def _quietly(work: Callable) -> Callable:
    def quiet() -> object:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            return work()

    return quiet


def _video(folder: Path, frames: int) -> Work:
    """Through a YOLOR of 8 channels at 32 pixels, so that all but the network shows."""
    scene = Scene(folder / str(frames), objects=3, classes=3)
    variant = dict(_delete_=True, name="tiny", widths=(8,) * 5, depths=(1,) * 4)
    checkpoint = scene.checkpoint("yolor-tiny", 32, {"model.variant": variant})
    clip, frame = scene.folder / "clip.mp4", cv2.resize(scene.image, (160, 96))
    writer = cv2.VideoWriter(str(clip), cv2.VideoWriter.fourcc(*"mp4v"), 25, (160, 96))
    for _ in range(frames):
        writer.write(frame)
    writer.release()
    return _quietly(partial(predict, checkpoint, [clip], scene.folder / "out", score=0))


def jobs() -> dict[str, Callable[[Scene], Work]]:
    published = {"model.train_cfg.assigner.type": "YOLORAssigner"}
    found = {
        "Training step, `yolor-tiny`, published assigner": partial(step, FAMILIES[0], published)
    }
    found |= {f"Training step, `{name}`": partial(step, name, {}) for name in FAMILIES}
    for title, make in (("Prediction", prediction), ("`test`", test), ("ONNX export", exporting)):
        found |= {f"{title}, `{name}`": partial(make, name) for name in FAMILIES}
    return found | {"`check`": checking, "Drawing": drawing}


def rows(folder: Path) -> Iterator[list[str]]:
    for number, (title, make) in enumerate(jobs().items()):
        for grown, usual in USUAL.items():
            job = partial(_in_scene, make, folder / f"{grown}-{number}", grown)
            yield row(title, job, usual, grown)
    yield row("Video, with its drawn copy", partial(_video, folder / "video"), 1000, "frames")
