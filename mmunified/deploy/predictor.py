"""Predictions from Python."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.utils import get_test_pipeline_cfg
from mmengine.dataset import Compose, pseudo_collate
from mmengine.device import get_device
from mmengine.registry import DefaultScope
from PIL import Image, ImageOps

from mmunified.data.images import read_image, to_eight_bit
from mmunified.deploy.fold import fold
from mmunified.deploy.stored import StoredModel
from mmunified.errors import UserError

ImageLike = str | os.PathLike | np.ndarray | Image.Image
DEFAULT_SCORE = 0.25


def as_bgr(image: ImageLike) -> np.ndarray:
    """(H, W, 3) uint8 BGR from a path, a PIL image, or a grey, BGR or BGRA array."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        deep = upright.mode.startswith(("I", "F"))  # convert() would clip these
        image = np.asarray(upright) if deep else np.asarray(upright.convert("RGB"))[..., ::-1]
    pixels = np.atleast_3d(image)
    if np.ndim(image) not in (2, 3) or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UserError(
            f"An image array is (H, W) or (H, W, 3) in BGR order, not {np.shape(image)}"
        )
    colours = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]
    return to_eight_bit(np.ascontiguousarray(colours))


class Predictor:
    """A checkpoint, ready to call on images."""

    def __init__(self, checkpoint: str | Path, device: str | None = None) -> None:
        stored = StoredModel.read(checkpoint)
        self.classes = stored.classes
        self.model: Any = fold(stored.build()).to(device or get_device())
        steps = get_test_pipeline_cfg(stored.cfg)
        with DefaultScope.overwrite_default_scope("mmdet"):
            self.pipeline = Compose([s for s in steps if not s["type"].startswith("Load")])

    def __call__(
        self,
        images: ImageLike | Iterable[ImageLike],
        score: float = DEFAULT_SCORE,
        batch_size: int = 8,
    ) -> Any:
        """For one image, ``{"detections": [{"label", "score", "box"}]}``; for several, a list.

        Boxes are x1, y1, x2, y2 in the image's own pixels. A model with those tasks adds
        ``labels`` and ``embedding``.
        """
        if isinstance(images, ImageLike):
            return next(self.stream([images], score))
        return list(self.stream(images, score, batch_size))

    def stream(
        self, images: Iterable[ImageLike], score: float = DEFAULT_SCORE, batch_size: int = 8
    ) -> Iterator[dict]:
        """The same results one by one, holding no more than a batch in memory."""
        inputs = (self._prepare(as_bgr(image)) for image in images)
        while batch := list(islice(inputs, batch_size)):
            with torch.no_grad():
                samples = self.model.test_step(pseudo_collate(batch))
            yield from (self._describe(sample, score) for sample in samples)

    def _prepare(self, image: np.ndarray) -> dict:
        return self.pipeline(
            {"img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}
        )

    def _describe(self, sample: DetDataSample, threshold: float) -> dict:
        found = sample.pred_instances
        rows = zip(found.labels.tolist(), found.scores.tolist(), found.bboxes.tolist(), strict=True)
        detections = [
            {"label": self.classes[label], "score": score, "box": box}
            for label, score, box in rows
            if score >= threshold
        ]
        result: dict[str, Any] = {"detections": detections}
        if "pred_label_scores" in sample:
            scored = zip(self.classes, sample.pred_label_scores.tolist(), strict=True)
            result["labels"] = [
                {"label": label, "score": score}
                for label, score in sorted(scored, key=lambda pair: -pair[1])
                if score >= threshold
            ]
        if "pred_embedding" in sample:
            result["embedding"] = sample.pred_embedding.tolist()
        return result


def load(checkpoint: str | Path, device: str | None = None) -> Predictor:
    """A callable that takes paths, arrays or PIL images. It uses a GPU if there is one."""
    return Predictor(checkpoint, device)
