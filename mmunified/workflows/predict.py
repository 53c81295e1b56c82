"""`mmunified predict`: pictures and a JSON file of what a checkpoint finds in images."""

import json
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mmunified.data.images import find_images, read_image
from mmunified.deploy.predictor import DEFAULT_SCORE, load
from mmunified.errors import UserError
from mmunified.workflows.drawing import draw_boxes, write_image


def predict(
    checkpoint: str | Path,
    inputs: Sequence[str | Path],
    out: str | Path,
    score: float = DEFAULT_SCORE,
    batch_size: int = 8,
) -> dict:
    """Writes ``predictions.json`` and, in the inputs' own folder structure, a picture of each.

    An unreadable file is listed under ``failed``, and the rest go on.
    """
    out = Path(out)
    pictures = _picture_paths(_image_files(inputs, out), out)
    predictor = load(checkpoint)
    pending: deque[tuple[Path, np.ndarray]] = deque()
    failed = []

    def readable() -> Iterator[np.ndarray]:
        for path in tqdm(pictures, "predict", unit="image", disable=None):
            try:
                pending.append((path, read_image(path)))
            except UserError as error:
                failed.append({"file": str(path), "error": str(error)})
                tqdm.write(str(error), sys.stderr)
            else:
                yield pending[-1][1]

    entries = []
    for result in predictor.stream(readable(), score, batch_size):
        path, image = pending.popleft()
        write_image(pictures[path], draw_detections(image, result["detections"], predictor.classes))
        entries.append({"file": str(path), **result})
    if not entries:
        raise UserError("None of the inputs is a readable image")
    listing = out / "predictions.json"
    listing.write_text(json.dumps(entries))
    return {
        "images": len(entries),
        "detections": sum(len(entry["detections"]) for entry in entries),
        "predictions": str(listing),
        "failed": failed,
    }


def draw_detections(
    image: np.ndarray, detections: list[dict], classes: Sequence[str]
) -> np.ndarray:
    """A copy of the image with a predictor's detections drawn on it."""
    boxes, scores = ([one[key] for one in detections] for key in ("box", "score"))
    return draw_boxes(
        image, boxes, [classes.index(d["label"]) for d in detections], classes, scores
    )


def _image_files(inputs: Sequence[str | Path], out: Path) -> list[Path]:
    files = []
    for path in map(Path, inputs):
        if path.is_dir():
            found = find_images(path)
            if path.resolve() in out.resolve().parents:  # Earlier pictures are not inputs.
                found = [one for one in found if out.resolve() not in one.resolve().parents]
            if not found:
                raise UserError(f"{path} holds no images")
            files += found
        elif path.exists():
            files.append(path)
        else:
            raise UserError(f"{path} does not exist. Give image files or folders")
    return files


def _picture_paths(files: list[Path], out: Path) -> dict[Path, Path]:
    root = os.path.commonpath([os.path.abspath(path.parent) for path in files])
    pictures = {}
    for path in files:
        picture = out / os.path.relpath(path, root)
        if picture.suffix.lower() not in (".jpg", ".jpeg", ".png"):
            picture = picture.with_name(f"{picture.name}.jpg")
        pictures[path] = picture
    folders = {path.parent.resolve() for path in files}
    if clash := folders & {picture.parent.resolve() for picture in pictures.values()}:
        raise UserError(f"Pictures would be written among the inputs in {min(clash)}: change --out")
    return pictures
