"""The files that results go to, each written as they arrive."""

import json
import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmunified.errors import UserError
from mmunified.workflows.drawing import draw_result, write_image
from mmunified.workflows.prediction.coco_ids import CocoIds
from mmunified.workflows.prediction.sources import Source, refuse_drawing_among
from mmunified.workflows.prediction.video import VideoWriter
from mmunified.workflows.writing import JsonList, writing_to

LISTING = "predictions.json"
FORMATS = {
    "coco": ("coco/results.json", "coco/images.json"),
    "yolo": ("yolo/labels", "yolo/classes.txt"),
}


def refuse_overwriting(out: Path, drawn: Sequence[Source], formats: Sequence[str]) -> None:
    """Results may replace those of an earlier prediction, and nothing else."""
    refuse_drawing_among(drawn, out)
    if (out / LISTING).is_file():
        return
    paths = [out / source.picture for source in drawn]
    paths += [out / name for kind in formats for name in FORMATS[kind]]
    if taken := next(filter(os.path.lexists, paths), None):
        raise UserError(f"{taken} would be overwritten: change --out")


class Frame(NamedTuple):
    """An image, or one frame of a video with its number from 0, time and frames per second."""

    source: Source
    image: np.ndarray
    number: int | None = None
    seconds: float = 0
    rate: float = 0


class Output:
    """``paths`` are what the user is told of."""

    paths: dict[str, Path]

    def add(self, frame: Frame, result: dict) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Finishes what is still open."""


class Listing(Output):
    """Our own JSON."""

    def __init__(self, out: Path) -> None:
        self._entries = JsonList(out / LISTING)
        self.paths = {"predictions": self._entries.path}

    def add(self, frame: Frame, result: dict) -> None:
        place = {"frame": frame.number, "time": round(frame.seconds, 4)} if frame.rate else {}
        self._entries.extend([{"file": str(frame.source.path), **place, **result}])


class Pictures(Output):
    """A drawn copy of each image and video."""

    def __init__(self, out: Path, classes: Sequence[str]) -> None:
        self._out, self._classes = out, classes
        self._video: VideoWriter | None = None
        self.paths = {"pictures": out}

    def add(self, frame: Frame, result: dict) -> None:
        drawn = draw_result(frame.image, result, self._classes)
        path = self._out / frame.source.picture
        if frame.number is None:
            write_image(path, drawn)
            return
        if self._video is None or frame.number == 0:
            self.close()
            self._video = VideoWriter(path, frame.rate, *drawn.shape[:2])
        self._video.write(drawn)

    def close(self) -> None:
        if self._video:
            self._video.close()


class CocoResults(Output):
    """COCO's result list, and beside it a COCO file that says what its ids stand for."""

    def __init__(self, out: Path, ids: CocoIds) -> None:
        self._ids, self._numbers = ids, count(1)
        results, images = FORMATS["coco"]
        self._results = JsonList(out / results)
        categories = [{"id": number, "name": name} for name, number in ids.categories.items()]
        opening = json.dumps({"info": {}, "categories": categories, "annotations": []})[:-1]
        self._images = JsonList(out / images, opening + ', "images": [', "]}")
        self.paths = {"coco": self._results.path}

    def add(self, frame: Frame, result: dict) -> None:
        images, categories = self._ids.images, self._ids.categories
        image_id = next(self._numbers) if images is None else images.get(frame.source.path)
        if image_id is None:
            return
        height, width = frame.image.shape[:2]
        image = dict(
            id=image_id, file_name=frame.source.name.as_posix(), width=width, height=height
        )
        self._images.extend([image | ({} if frame.number is None else {"frame": frame.number})])
        records = []
        for one in result["detections"]:
            if one["label"] in categories:
                x1, y1, x2, y2 = one["box"]
                record = dict(image_id=image_id, category_id=categories[one["label"]])
                record.update(bbox=[x1, y1, x2 - x1, y2 - y1], score=one["score"])
                records.append(record | ({"segmentation": one["mask"]} if "mask" in one else {}))
        self._results.extend(records)


class YoloLabels(Output):
    """A text file for each image or frame, as labelling tools and `mmunified train` read them."""

    def __init__(self, out: Path, classes: Sequence[str]) -> None:
        self._folder, names = (out / name for name in FORMATS["yolo"])
        self._numbers = {name: number for number, name in enumerate(classes)}
        with writing_to(names) as path:
            path.write_text("".join(" ".join(name.split()) + "\n" for name in classes), "utf-8")
        self.paths = {"yolo": path.parent}

    def add(self, frame: Frame, result: dict) -> None:
        size, lines = np.array(frame.image.shape[1::-1]), []
        for one in result["detections"]:
            low, high = (np.reshape(one["box"], (2, 2)) / size).clip(0, 1)
            values = " ".join(f"{value:.6f}" for value in (*(low + high) / 2, *(high - low)))
            lines.append(f"{self._numbers[one['label']]} {values}\n")
        # A video's folder keeps its suffix, which sets it apart from an input folder of its name.
        source = frame.source
        name = source.stem if frame.number is None else source.picture / f"{frame.number:06}"
        with writing_to(self._folder / f"{name}.txt") as path:
            path.write_text("".join(lines))
