"""Generated images and boxes, for trying, checking and timing models with no download."""

import json
from pathlib import Path

import cv2
import numpy as np

CORNERS = {"circle": 40, "square": 4, "triangle": 3}


def write_shapes(folder: Path, counts: dict[str, int], size: int = 160, seed: int = 0) -> None:
    """Writes ``counts[split]`` images of shapes in random colours, with COCO boxes and masks."""
    rng = np.random.default_rng(seed)
    categories = [{"id": number, "name": name} for number, name in enumerate(CORNERS, 1)]
    for split, count in counts.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for image_id in range(1, count + 1):
            image, objects = random_scene(rng, size)
            name = f"{image_id:04}.jpg"
            cv2.imencode(".jpg", image)[1].tofile(folder / split / name)
            images.append({"id": image_id, "file_name": name, "width": size, "height": size})
            annotations += [{"image_id": image_id, **one} for one in objects]
        numbered = [{"id": number, **one} for number, one in enumerate(annotations, 1)]
        labels = {"images": images, "annotations": numbered, "categories": categories}
        (folder / split / "annotations.json").write_text(json.dumps(labels))


def random_scene(rng: np.random.Generator, size: int) -> tuple[np.ndarray, list[dict]]:
    """Up to four bright shapes that do not touch, on a mottled dark ground."""
    ground = rng.integers(0, 100, (5, 5, 3), dtype=np.uint8)
    image = cv2.resize(ground, (size, size), interpolation=cv2.INTER_CUBIC)
    discs: list[tuple[np.ndarray, float]] = []
    objects = []
    for _ in range(rng.integers(1, 5)):
        radius = rng.uniform(0.08, 0.22) * size
        centre = rng.uniform(radius, size - radius - 1, 2)
        if any(np.linalg.norm(centre - other) < radius + reach for other, reach in discs):
            continue
        discs.append((centre, radius))
        label = int(rng.integers(len(CORNERS)))
        corners = list(CORNERS.values())[label]
        angles = rng.uniform(0, 2 * np.pi) + 2 * np.pi * np.arange(corners) / corners
        points = np.rint(centre + radius * np.c_[np.cos(angles), np.sin(angles)]).astype(np.int32)
        cv2.fillPoly(image, [points], rng.integers(120, 256, 3).tolist(), cv2.LINE_AA)
        x, y, w, h = cv2.boundingRect(points)
        box = {"category_id": label + 1, "bbox": [x, y, w, h], "area": w * h, "iscrowd": 0}
        objects.append({**box, "segmentation": [(points + 0.5).ravel().tolist()]})
    return image, objects


def generated_picture(seed: int) -> np.ndarray:
    """640x480: shapes, and noise of several grains, so that few places score the same."""
    random = np.random.default_rng(seed)
    grains = [random.normal(0, 14, (side, side, 3)) for side in (6, 24, 96)]
    noise = sum(cv2.resize(grain, (640, 640)) for grain in grains)
    return (random_scene(random, 640)[0] + noise + 20)[80:560].clip(0, 255).astype(np.uint8)


def random_boxes(image: np.ndarray, count: int) -> np.ndarray:
    """(count, 4) corners within the image."""
    corners = np.random.default_rng(count).random((count, 2, 2))
    return (np.sort(corners, axis=1) * image.shape[1::-1]).reshape(-1, 4)
