"""What the comparisons run on. Each thing is made when first needed, and kept in the out folder."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from mmunified.data import LabelledData, read_data
from mmunified.data.images import read_image
from mmunified.data.transforms import GREY, resize_long_side

COMMAND = [sys.executable, "-m", "_mmunified_cli"]
TRAINED_SIZE = 320
_DETR = "facebook/detr-resnet-50"
_CALIBRATION_IMAGES = 64


def _larger_yolor(variant: str) -> list[str]:
    """The published recipe needs far more data, so the large networks learn by yolor-tiny's."""
    model = [f"model.variant={variant}", "model.test_dtype=auto", "model.test_cfg.pad_to=64"]
    run = ["optim_wrapper.optimizer.lr=0.006", "train_cfg.val_interval=8"]
    return ["yolor-tiny", "--epochs", "8", "--cfg-options", *model, *run]


_RECIPES = {
    "yolor-tiny": ["yolor-tiny", "--epochs", "12"],
    "yolor-csp": _larger_yolor("csp"),
    "yolor-p6": _larger_yolor("p6"),
    "multipath-lite": ["multipath-lite"],
    "cpc-lite": ["cpc-lite"],
}


def mmunified(*words: object) -> None:
    subprocess.run([*COMMAND, *map(str, words)], check=True, stdout=sys.stderr)


@dataclass(frozen=True)
class Materials:
    """The command line's settings."""

    data: Path
    coco: Path
    unlabelled: Path
    out: Path
    peer_python: Path | None
    offline: bool

    def weights(self, name: str) -> Path:
        folder = self.out / "weights" / name
        if not (folder / "curves.png").exists():  # which a run draws when it ends
            data = self.unlabelled if name.startswith("cpc") else self.data
            scratch = ["--scratch"] * self.offline
            mmunified(
                "train", "--data", data, "--out", folder, "--resume", *scratch, *_RECIPES[name]
            )
        return folder / "best.pth"

    def detr(self) -> tuple[str, Path]:
        """What transformers loads, and the same as our checkpoint."""
        stem = self.out / "weights" / ("seeded-detr" if self.offline else "detr")
        source, checkpoint = str(stem) if self.offline else _DETR, stem.with_suffix(".pth")
        if not checkpoint.exists():
            if self.offline:
                _write_seeded_detr(source)
            mmunified("convert", source, checkpoint)
        return source, checkpoint

    def int8(self, name: str, size: int) -> Path:
        export = self.out / "exports" / f"{name}-{size}.xml"
        if not export.exists():
            options = ["--int8", "--data", self.sheets(size), "--size", size, "--max-loss", 1]
            mmunified("export", self.weights(name), "--out", export, *options)
        return export

    def sheets(self, size: int) -> Path:
        """The data with its images side by side, so that objects keep the size they trained at."""
        folder = self.out / f"sheets-{size}"
        if not (folder / "test.json").exists():
            for split in ("train", "val", "test"):
                _write_sheets(read_data(self.data), split, size // TRAINED_SIZE, folder)
        return folder

    def yolo_layout(self, source: Path) -> Path:
        """The data.yaml of a copy that Ultralytics reads."""
        index = self.out / "yolo" / source.name / "data.yaml"
        if not index.exists():
            _write_yolo_layout(read_data(source), index)
        return index


def _write_seeded_detr(folder: str) -> None:
    import transformers

    transformers.set_seed(0)
    config = transformers.DetrConfig(num_labels=91)
    transformers.DetrForObjectDetection(config).save_pretrained(folder)
    transformers.DetrImageProcessor().save_pretrained(folder)


def _write_sheets(data: LabelledData, split: str, across: int, folder: Path) -> None:
    samples = data.split(split)[: _CALIBRATION_IMAGES if split == "train" else None]
    cells = [resize_long_side(read_image(sample.path), TRAINED_SIZE) for sample in samples]
    height, width = np.max([cell.shape[:2] for cell, _ in cells], axis=0).tolist()
    count = -(-len(cells) // across**2)
    sheets, boxes = np.full((count, across * height, across * width, 3), GREY, np.uint8), []
    for index, (sample, (cell, factors)) in enumerate(zip(samples, cells, strict=True)):
        sheet, x, y = index // across**2, index % across * width, index // across % across * height
        sheets[sheet, y : y + cell.shape[0], x : x + cell.shape[1]] = cell
        for one in sample.instance_dicts():
            low, high = np.reshape(one["bbox"], (2, 2)) * factors + [x, y]
            box = dict(bbox=[*low, *(high - low)], iscrowd=one["ignore_flag"], id=len(boxes) + 1)
            boxes.append(dict(box, image_id=sheet, category_id=one["bbox_label"]))
    (folder / split).mkdir(parents=True, exist_ok=True)
    images = [dict(id=n, file_name=f"{split}/{n:04}.jpg") for n in range(count)]
    for image, sheet in zip(images, sheets, strict=True):
        cv2.imwrite(str(folder / image["file_name"]), sheet)
    categories = [dict(id=label, name=name) for label, name in enumerate(data.classes)]
    labels = dict(images=images, annotations=boxes, categories=categories)
    (folder / f"{split}.json").write_text(json.dumps(labels))


def _write_yolo_layout(data: LabelledData, index: Path) -> None:
    for split, samples in data.splits.items():
        images, labels = (index.parent / kind / split for kind in ("images", "labels"))
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for sample in samples:
            (images / sample.path.name).symlink_to(sample.path)
            rows = []
            for one in sample.instances[~sample.instances["ignore"]]:
                low, high = one["bbox"].reshape(2, 2) / [sample.width, sample.height]
                rows.append(" ".join(map(str, [one["label"], *(low + high) / 2, *(high - low)])))
            (labels / f"{sample.path.stem}.txt").write_text("\n".join(rows))
    splits = dict(train="images/train", val="images/val")
    index.write_text(json.dumps(dict(splits, path=str(index.parent), names=data.classes)))
