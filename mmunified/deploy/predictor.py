"""Predictions from Python."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.structures import BaseDataElement

from mmunified.deploy.export.model import ExportedModel, read_model
from mmunified.deploy.fast import fastest
from mmunified.deploy.inputs import ImageLike, as_bgr, in_batches
from mmunified.deploy.pipeline import Pipeline
from mmunified.deploy.results import describe
from mmunified.deploy.stored import StoredModel
from mmunified.deploy.tasks import Text, is_one_text, named_task, task_for, tasks_of, text_rows
from mmunified.deploy.tiles import MIN_TILE, predict_tiled
from mmunified.errors import UserError
from mmunified.host.runner import merge_overrides, naming_bad_settings

DEFAULT_SCORE = 0.25
# A photograph shows one scene at any resolution, and a 48-megapixel one is 8,064 pixels wide.
LARGEST_PHOTO = 8192


class Predictor:
    """A checkpoint or an export, ready to call.

    Args:
        task: The one to do when a call names none.
    """

    def __init__(
        self, stored: StoredModel, device: str | None = None, task: str | None = None
    ) -> None:
        model: Any = stored.build()
        self.is_export = isinstance(model, ExportedModel)
        self.tasks = [model.description.task] if self.is_export else tasks_of(model, stored.classes)
        self.task = named_task(self.tasks, task or self.tasks[0].name)
        self._default = task
        self._metas = {one.name: stored.dataset_meta(one.name) for one in self.tasks}
        model = model.to(device or get_device())
        self.model = model if self.is_export else fastest(model)
        self.pipeline = Pipeline(stored.cfg)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @property
    def dataset_meta(self) -> dict:
        return self._metas[self.task.name]

    @property
    def needs_proposals(self) -> bool:
        """Whether it scores proposals, and has no RPN to make them."""
        return self.pipeline.takes_proposals and not getattr(self.model, "with_rpn", False)

    def for_task(self, name: str | None, has_image: bool, has_text: bool) -> "Predictor":
        """The same model, set to the task that is named or that suits the input."""
        chosen = copy.copy(self)
        chosen.task = task_for(self.tasks, name or self._default, has_image, has_text)
        chosen._default = chosen.task.name
        return chosen

    def __call__(
        self,
        images: ImageLike | Iterable[ImageLike] | None = None,
        score: float = DEFAULT_SCORE,
        batch_size: int = 8,
        tile: int | None = None,
        proposals: Any = None,
        task: str | None = None,
        text: Text | None = None,
    ) -> Any:
        """For one image, ``{"detections": [{"label", "score", "box"}]}``; for several, a list.

        Boxes are x1, y1, x2, y2 in the image's own pixels. ``results.describe`` lists what other
        tasks add.

        Args:
            tile: Searches larger images in tiles of this many pixels; 0 never does. By default,
                only images larger than any photograph are tiled.
            proposals: For Fast R-CNN and MultiPath, in place of their RPN's: an image's (R, 4)
                boxes, or a dict of ``bboxes``, ``scores`` and ``masks``. A list for several.
            task: One of a UniT's, if the input could be for several.
            text: A string, or two if the task reads a pair; or a list of those. One text goes with
                every image, and one image with every text.
        """
        chosen = self.for_task(task, images is not None, text is not None)
        if images is not None and not isinstance(images, ImageLike):
            return list(chosen.stream(images, score, batch_size, tile, proposals, text=text))
        one = None if images is None else [images]
        given = None if proposals is None else [proposals]
        results = list(chosen.stream(one, score, batch_size, tile, given, text=text))
        return results[0] if is_one_text(text, chosen.task) else results

    def stream(
        self,
        images: Iterable[ImageLike] | None = None,
        score: float = DEFAULT_SCORE,
        batch_size: int = 8,
        tile: int | None = None,
        proposals: Iterable | None = None,
        task: str | None = None,
        text: Text | None = None,
    ) -> Iterator[dict]:
        """The same results one by one, holding no more than a batch in memory."""
        chosen = self.for_task(task, images is not None, text is not None)
        predict = partial(chosen._predict, score=score, batch_size=batch_size)
        if proposals is not None and (tile or not self.pipeline.takes_proposals):
            raise UserError(
                "Proposals are for Fast R-CNN and MultiPath, without tiles. Their exports need "
                "--given-proposals"
            )
        if tile and not chosen.task.detects:
            raise UserError(f"Tiles are for detection, not {chosen.task.name}: leave out --tile")
        pixels = None if images is None else map(as_bgr, images)
        if text is not None or pixels is None:
            texts = text_rows([] if text is None else text, chosen.task)
            asked = self.pipeline.with_texts(pixels, texts)
            yield from chosen._described(asked, score, batch_size)
        elif proposals is not None:
            yield from predict(pixels, proposals=iter(proposals))
        else:
            for batch in in_batches(pixels, batch_size):
                tiles = [(image, chosen._tile_for(image, tile)) for image in batch]
                plain = predict(image for image, side in tiles if not side)
                for image, side in tiles:
                    yield (
                        predict_tiled(image, side, self.input_side, predict)
                        if side
                        else next(plain)
                    )

    @property
    def input_side(self) -> int:
        """The side at which the network sees a large square image."""
        return self.model.description.input_side if self.is_export else self.pipeline.side

    def suggested_tile(self, image: np.ndarray) -> int:
        """For a detector, the side of its training images if this one is far larger; else 0."""
        side = max(MIN_TILE, self.dataset_meta.get("image_side") or self.input_side)
        return side if max(image.shape[:2]) >= 4 * side and self.task.detects else 0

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
            prepared = [self.pipeline(image, proposals) for image in batch]
            yield from self._described(prepared, score, batch_size)

    def _described(self, prepared: Iterable[dict], score: float, batch_size: int) -> Iterator[dict]:
        waiting = iter(prepared)
        while batch := list(islice(waiting, batch_size)):
            # Padding to a neighbour's size would change an image's result.
            by_shape: dict[tuple, dict[int, dict]] = defaultdict(dict)
            for index, one in enumerate(batch):
                one["data_samples"].set_metainfo({"task": self.task.name, "lowest_score": score})
                by_shape[one["inputs"].shape if "inputs" in one else ()][index] = one
            results = {
                index: describe(sample, self.task, score)
                for group in by_shape.values()
                for index, sample in zip(group, run(self.model, group.values()), strict=True)
            }
            yield from (results[index] for index in range(len(batch)))


@torch.no_grad()
def run(model: Any, prepared: Iterable[dict]) -> list[BaseDataElement]:
    """The model's data samples for a pipeline's outputs."""
    batch = list(prepared)
    return model.test_step({key: [one[key] for one in batch] for key in batch[0]})


def load(
    checkpoint: str | Path,
    device: str | None = None,
    cfg_options: dict | None = None,
    task: str | None = None,
) -> Predictor:
    """A callable that takes paths, arrays or PIL images. It uses a GPU if there is one.

    Args:
        checkpoint: Or an export.
        cfg_options: Changes to the stored config, such as ``{"model.test_cfg.rcnn.flip": True}``.
        task: A UniT's, for calls that name none.
    """
    stored = read_model(checkpoint, cfg_options)
    merge_overrides(stored.cfg, cfg_options)
    with naming_bad_settings():
        return Predictor(stored, device, task)
