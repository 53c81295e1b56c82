"""Predictions from Python."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.models import BaseDetector
from mmdet.utils import get_test_pipeline_cfg
from mmengine.dataset import Compose, pseudo_collate
from mmengine.device import get_device
from mmengine.registry import DefaultScope
from mmengine.structures import BaseDataElement

from mmunified.data.proposal_files import PROPOSAL_STEPS, checked_proposals
from mmunified.deploy.fold import fold
from mmunified.deploy.inputs import ImageLike, as_bgr, in_batches
from mmunified.deploy.narrow import narrow_when_used
from mmunified.deploy.results import describe
from mmunified.deploy.stored import StoredModel
from mmunified.deploy.tiles import MIN_TILE, predict_tiled
from mmunified.errors import UserError
from mmunified.host.runner import merge_overrides, naming_bad_settings

DEFAULT_SCORE = 0.25
# A photograph shows one scene at any resolution, and a 48-megapixel one is 8,064 pixels wide.
LARGEST_PHOTO = 8192


class Predictor:
    """A checkpoint, ready to call on images."""

    def __init__(self, stored: StoredModel, device: str | None = None) -> None:
        self.classes = stored.classes
        self.dataset_meta = stored.meta.get("dataset_meta", {})
        self.model: Any = fold(stored.build()).to(device or get_device())
        narrow_when_used(self.model)
        self.detects = isinstance(self.model, BaseDetector)
        steps = get_test_pipeline_cfg(stored.cfg)
        self.takes_proposals = any(step["type"] in PROPOSAL_STEPS for step in steps)
        steps = [
            s for s in steps if not s["type"].startswith("Load") or s["type"] in PROPOSAL_STEPS
        ]
        with DefaultScope.overwrite_default_scope("mmdet"):
            self.pipeline = Compose(steps)

    def __call__(
        self,
        images: ImageLike | Iterable[ImageLike],
        score: float = DEFAULT_SCORE,
        batch_size: int = 8,
        tile: int | None = None,
        proposals: Any = None,
    ) -> Any:
        """For one image, ``{"detections": [{"label", "score", "box"}]}``; for several, a list.

        Boxes are x1, y1, x2, y2 in the image's own pixels. ``results.describe`` lists what other
        tasks add.

        Args:
            tile: Searches larger images in tiles of this many pixels; 0 never does. By default,
                only images larger than any photograph are tiled.
            proposals: For Fast R-CNN and MultiPath, in place of their RPN's: an image's (R, 4)
                boxes, or a dict of ``bboxes``, ``scores`` and ``masks``. A list for several.
        """
        if isinstance(images, ImageLike):
            given = None if proposals is None else [proposals]
            return next(self.stream([images], score, batch_size, tile, given))
        return list(self.stream(images, score, batch_size, tile, proposals))

    def stream(
        self,
        images: Iterable[ImageLike],
        score: float = DEFAULT_SCORE,
        batch_size: int = 8,
        tile: int | None = None,
        proposals: Iterable | None = None,
    ) -> Iterator[dict]:
        """The same results one by one, holding no more than a batch in memory."""
        predict = partial(self._predict, score=score, batch_size=batch_size)
        if proposals is not None:
            if tile or not self.takes_proposals:
                raise UserError("Proposals are for Fast R-CNN and MultiPath, without tiles")
            yield from predict(map(as_bgr, images), proposals=iter(proposals))
            return
        for batch in in_batches(map(as_bgr, images), batch_size):
            tiles = [(image, self._tile_for(image, tile)) for image in batch]
            plain = predict(image for image, side in tiles if not side)
            for image, side in tiles:
                yield predict_tiled(image, side, self.input_side, predict) if side else next(plain)

    @cached_property
    def input_side(self) -> int:
        """The side at which the network sees a large square image."""
        return max(self._prepare(np.zeros((2048, 2048, 3), np.uint8))["inputs"].shape[-2:])

    def suggested_tile(self, image: np.ndarray) -> int:
        """For a detector, the side of its training images if this one is far larger; else 0."""
        side = max(MIN_TILE, self.dataset_meta.get("image_side") or self.input_side)
        return side if max(image.shape[:2]) >= 4 * side and self.detects else 0

    def _tile_for(self, image: np.ndarray, tile: int | None) -> int:
        longest = max(image.shape[:2])
        if tile is None:
            return self.suggested_tile(image) if longest > LARGEST_PHOTO else 0
        return tile if longest > tile else 0

    def _predict(
        self,
        images: Iterable[np.ndarray],
        score: float,
        batch_size: int,
        proposals: Iterator | None = None,
    ) -> Iterator[dict]:
        for batch in in_batches(images, batch_size):
            # Padding to a neighbour's size would change an image's result.
            by_shape: dict[torch.Size, dict[int, dict]] = defaultdict(dict)
            for index, image in enumerate(batch):
                prepared = self._prepare(image, **(_next_proposals(proposals) if proposals else {}))
                by_shape[prepared["inputs"].shape][index] = prepared
            results = {
                index: describe(sample, self.classes, score)
                for group in by_shape.values()
                for index, sample in zip(group, self._run(list(group.values())), strict=True)
            }
            yield from (results[index] for index in range(len(batch)))

    def _prepare(self, image: np.ndarray, **more: Any) -> dict:
        shapes = dict.fromkeys(("img_shape", "ori_shape"), image.shape[:2])
        return self.pipeline({"img": image, **shapes, **more})

    @torch.no_grad()
    def _run(self, batch: list[dict]) -> list[BaseDataElement]:
        """The data samples of prepared images of one shape."""
        return self.model.test_step(pseudo_collate(batch))


def _next_proposals(proposals: Iterator) -> dict:
    given = next(proposals, None)
    parts = given if isinstance(given, dict) else {"bboxes": given}
    try:
        return {"proposals": checked_proposals(*map(parts.get, ("bboxes", "scores", "masks")))}
    except ValueError as error:
        raise UserError(f"Each image needs its own proposals: {error}") from error


def load(
    checkpoint: str | Path, device: str | None = None, cfg_options: dict | None = None
) -> Predictor:
    """A callable that takes paths, arrays or PIL images. It uses a GPU if there is one.

    Args:
        cfg_options: Changes to the stored config, such as ``{"model.test_cfg.rcnn.flip": True}``.
    """
    stored = StoredModel.read(checkpoint)
    merge_overrides(stored.cfg, cfg_options)
    with naming_bad_settings():
        return Predictor(stored, device)
