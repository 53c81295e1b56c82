"""Writers of small data sets. A scene is {image name: [(class, x1, y1, x2, y2), ...]}."""

import json
import re
import zlib
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

TEST_FOLDER = re.compile(r".*/pytest-\d+/(popen-gw\d+/)?[^/]+")
WIDTH, HEIGHT = 80, 40
NAMES = ["dog", "cat"]
TRAIN = {
    "a": [("cat", 10, 5, 30, 25), ("dog", 40, 10, 80, 40)],
    "b": [("dog", 0, 0, 8, 4)],
    "c": [],
}
VAL = {"d": [("cat", 20, 10, 60, 30)]}
SCENES = {"train": TRAIN, "val": VAL}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def image(path, size=(WIDTH, HEIGHT), **options):
    """Noise that depends on the path in the test's folder: unique there, and alike in each run."""
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(zlib.crc32(TEST_FOLDER.sub("", path.as_posix()).encode()))
    Image.fromarray(random.integers(0, 256, (*size[::-1], 3), np.uint8)).save(path, **options)
    return path


def images(folder, scene):
    for name in scene:
        image(folder / f"{name}.jpg")


def coco_document(scene, ids=None, prefix=""):
    ids = ids or {"dog": 1, "cat": 2}
    return dict(
        images=[
            dict(id=number, file_name=f"{prefix}{name}.jpg", width=WIDTH, height=HEIGHT)
            for number, name in enumerate(scene)
        ],
        annotations=[
            dict(id=0, image_id=number, category_id=ids[name], bbox=[x1, y1, x2 - x1, y2 - y1])
            for number, boxes in enumerate(scene.values())
            for name, x1, y1, x2, y2 in boxes
        ],
        categories=[dict(id=number, name=name) for name, number in ids.items()],
    )


def coco(path, scene, ids=None, prefix="", edit=None):
    document = coco_document(scene, ids, prefix)
    if edit:
        edit(document)
    return write(path, json.dumps(document))


def voc(folder, scene, size=(WIDTH, HEIGHT)):
    for stem, boxes in scene.items():
        objects = "".join(
            f"<object><name>{escape(name)}</name><difficult>0</difficult><bndbox>"
            f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2 + 1}</xmax><ymax>{y2 + 1}</ymax>"
            "</bndbox></object>\n"
            for name, x1, y1, x2, y2 in boxes
        )
        write(
            folder / f"{stem}.xml",
            f"<annotation><filename>{stem}.jpg</filename><size><width>{size[0]}</width>"
            f"<height>{size[1]}</height></size>\n{objects}</annotation>",
        )


def yolo(folder, scene, names=NAMES):
    for stem, boxes in scene.items():
        lines = [
            f"{names.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
            f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
            for name, x1, y1, x2, y2 in boxes
        ]
        write(folder / f"{stem}.txt", "".join(lines))


def coco_folder(folder, scene, **options):
    images(folder, scene)
    return coco(folder / "labels.json", scene, **options)


def voc_folder(folder, scene):
    images(folder, scene)
    voc(folder, scene)
    return folder


def yolo_folder(folder, scene, names=NAMES):
    images(folder, scene)
    yolo(folder, scene, names)
    write(folder / "classes.txt", "\n".join(names))
    return folder


def scene_of(data, split="all"):
    return {
        sample.path.stem: [
            (data.classes[instance["bbox_label"]], *(round(v, 4) for v in instance["bbox"]))
            for instance in sample.instance_dicts()
        ]
        for sample in data.split(split)
    }


def scenes_of(data):
    return {split: scene_of(data, split) for split in data.splits}


def found(data, words):
    """How many findings have these words in their reason."""
    return sum(item["count"] for item in data.summary()["findings"] if words in item["reason"])
