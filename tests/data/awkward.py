"""One COCO folder with every awkward case in it. Each image is a white box on a dark ground."""

import json
import shutil

import cv2
import numpy as np
from PIL import Image

from data.layouts import image, write

WIDTH, HEIGHT = 96, 64
TURNS = {6: Image.Transpose.ROTATE_90, 3: Image.Transpose.ROTATE_180, 8: Image.Transpose.ROTATE_270}


def turned(orientation, **options):
    def save(picture, path):
        exif = Image.Exif()
        exif[274] = orientation
        picture.transpose(TURNS[orientation]).save(path, exif=exif, **options)

    return save


def in_mode(mode, **options):
    def save(picture, path):
        picture = picture.convert(mode, palette=Image.Palette.ADAPTIVE)
        if "A" in mode:
            picture.putalpha(60)
        picture.save(path, **options)

    return save


def deep(white, dtype, mode="RGB"):
    def save(picture, path):
        values = np.asarray(picture.convert(mode)) / 255 * white
        cv2.imencode(path.suffix, values.astype(dtype))[1].tofile(path)

    return save


SAVERS = {
    "turned.JPG": turned(6, quality=98),
    "turned é.png": turned(8),
    "turned 2.webp": turned(6, lossless=True),
    "turned 3.tif": turned(6),
    "upside down.jpeg": turned(3, quality=98),
    "grey.png": in_mode("L"),
    "alpha.png": in_mode("RGBA"),
    "alpha 2.TIFF": in_mode("RGBA"),
    "palette.png": in_mode("P"),
    "cmyk.jpg": in_mode("CMYK", quality=98),
    "12 bits.png": deep(4095, np.uint16, "L"),
    "12 bits 2.tif": deep(4095, np.uint16),
    "16 bits.png": deep(65535, np.uint16),
    "float.tif": deep(1, np.float32, "L"),
}
UNUSABLE = ["missing.jpg", "cut.jpg", "holed.jpg", "holed 2.png", "copy.png"]


def scene(split, name):
    """The upright pixels, and the box."""
    number = list(SAVERS).index(name)
    x, y = 8 + 2 * number, 8 if split == "train" else 16
    pixels = np.full((HEIGHT, WIDTH, 3), 40, np.uint8)
    pixels[y : y + 32, x : x + 48] = 255
    return pixels, [x, y, x + 48, y + 32]


def class_of(name):
    return ("box", "Crate")[list(SAVERS).index(name) % 2]


def write_awkward(root):
    """The files number and spell their classes differently, and have no area, iscrowd or info."""
    numbering = {"val": {"crate": 0, "BOX": 1}, "train": {"box": "3", "Crate": "17"}}
    for split, ids in numbering.items():
        folder, spelt = root / split / "my photos", {name.lower(): n for name, n in ids.items()}
        folder.mkdir(parents=True)
        boxes = {}
        for name, save in SAVERS.items():
            pixels, (x1, y1, x2, y2) = scene(split, name)
            save(Image.fromarray(pixels), folder / name)
            boxes[name] = [(spelt[class_of(name).lower()], [x1, y1, x2 - x1, y2 - y1])]
        Image.new("RGB", (WIDTH, HEIGHT), (40, 40, len(split))).save(folder / "background.bmp")
        boxes["background.bmp"] = [(spelt["box"], box) for box in ([5, 5, 0, 9], [200, 0, 9, 9])]
        x, y, width, height = boxes["grey.png"][0][1]
        boxes["grey.png"][0][1][:] = x + width, y + height, -width, -height
        for name in _write_unusable(folder, root / "val/my photos/grey.png"):
            boxes[name] = [(spelt["box"], [1, 1, 30, 30])]
        categories = [dict(id=n, name=name, supercategory="things") for name, n in ids.items()]
        document = dict(
            categories=[dict(id=99, name="things", supercategory="none"), *categories],
            images=[dict(id=n, file_name=f"my photos\\{name}") for n, name in enumerate(boxes)],
            annotations=[
                dict(id=0, image_id=str(n), category_id=category, bbox=box)
                for n, own in enumerate(boxes.values())
                for category, box in own
            ],
        )
        text = json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n")
        write(root / split / "_annotations.coco.json", "\ufeff" + text)
    return root


def _write_unusable(folder, validated):
    for name in UNUSABLE[1:4]:
        content = image(folder / name, (WIDTH, HEIGHT)).read_bytes()
        half = len(content) // 2  # A JPEG of noise can close over a small hole without a trace.
        write(folder / name, content[:half] + (b"" if name == "cut.jpg" else content[-200:]))
    if folder == validated.parent:
        return UNUSABLE[:4]
    shutil.copy(validated, folder / "copy.png")
    return UNUSABLE
