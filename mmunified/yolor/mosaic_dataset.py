"""A training set of mosaics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from mmdet.registry import DATASETS
from mmdet.utils import ConfigType, OptConfigType
from mmengine.dataset import Compose

from mmunified.data.transforms import read_shrunk
from mmunified.errors import check_choice
from mmunified.yolor.mosaic import LAYOUTS, Tile, compose, mix_up

_Named = tuple[Tile, str]  # with its file
_FEWEST_TO_MIX = 8  # images in a batch


@dataclass(frozen=True)
class _Phase:
    tiles: int
    scale: float
    translate: float
    mixup: float

    def __post_init__(self) -> None:
        check_choice("tiles", self.tiles, LAYOUTS)


@DATASETS.register_module()
class MosaicDataset:
    """Wraps any mmdet detection data set. Item i is a mosaic of image i and random others.

    It reads the images itself, without the wrapped set's pipeline, and hands ``img``,
    ``gt_bboxes`` and ``gt_bboxes_labels`` to its own. Ignored boxes are left out.

    Args:
        dataset: The images.
        pipeline: What follows the mosaic.
        size: The side of the output, and the long side of each image before scaling.
        tiles: Images in a mosaic: 1, 4 or 9.
        scale: The zoom is uniform in 1 ± this.
        translate: The centre moves by up to this share of ``size``.
        mixup: The probability of blending with a second mosaic.
        final: Other values of the four settings above for the last ``share`` of the run.
        cache_megabytes: If all resized images fit in this, each loader process keeps them.
        mix_batches: If they do not, the others are drawn from the same batch, so that each image is
            decoded once and not four times. Small batches still draw from all images.
    """

    def __init__(
        self,
        dataset: ConfigType,
        pipeline: Sequence[ConfigType],
        size: int,
        tiles: int = 4,
        scale: float = 0.9,
        translate: float = 0.1,
        mixup: float = 0.0,
        final: OptConfigType = None,
        cache_megabytes: int = 1024,
        mix_batches: bool = False,
    ) -> None:
        self.dataset = DATASETS.build(dataset)
        self.pipeline = Compose([self._compose, *pipeline])
        self.size, self.mix_batches = size, mix_batches
        changes = dict(final or {})
        self.final_share = changes.pop("share", 0.0)
        main = _Phase(tiles, scale, translate, mixup)
        self.phases = (main, replace(main, **changes))
        self._fewest_to_mix = max(_FEWEST_TO_MIX, *(phase.tiles for phase in self.phases))
        self._phase = torch.zeros((), dtype=torch.long).share_memory_()  # seen by live workers
        self._caching = len(self) * size * size * 3 <= cache_megabytes * 2**20
        self._cache: dict[int, _Named] = {}

    @property
    def metainfo(self) -> dict:
        return self.dataset.metainfo

    def get_data_info(self, index: int) -> dict:
        return {**self.dataset.get_data_info(index), "mosaic_index": index}

    def set_epoch(self, epoch: int, max_epochs: int) -> None:
        """Chooses the phase of an epoch, counted from 0."""
        self._phase.fill_(epoch >= max_epochs - round(self.final_share * max_epochs))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict:
        return self.pipeline({"mosaic_index": index})

    def __getitems__(self, indices: Iterable[int]) -> list[dict]:
        """What a ``DataLoader`` calls for a batch."""
        batch = list(indices)
        if self._caching or not self.mix_batches or len(set(batch)) < self._fewest_to_mix:
            return [self[index] for index in batch]
        tiles = {index: self._tile(index) for index in batch}
        return [self.pipeline({"mosaic_index": index, "tiles": tiles}) for index in batch]

    def _compose(self, request: dict) -> dict:
        """The pipeline's first step, where mmdet's data set benchmark expects all the loading."""
        phase, tiles = self.phases[int(self._phase)], request.get("tiles")
        mosaic, paths = self._mosaic(request["mosaic_index"], phase, tiles)
        if np.random.random() < phase.mixup:
            first = np.random.choice(list(tiles)) if tiles else np.random.randint(len(self))
            other, other_paths = self._mosaic(int(first), phase, tiles)
            mosaic, paths = mix_up(mosaic, other), paths + other_paths
        return {
            "img": mosaic.image,
            "img_shape": mosaic.image.shape[:2],
            "img_path": paths[0],
            "mixed_paths": paths,
            "gt_bboxes": mosaic.boxes,
            "gt_bboxes_labels": mosaic.labels,
            "gt_ignore_flags": np.zeros(len(mosaic.labels), bool),  # Stock heads expect them.
        }

    def _mosaic(
        self, index: int, phase: _Phase, batch: dict[int, _Named] | None
    ) -> tuple[Tile, tuple[str, ...]]:
        if batch:
            others = np.random.permutation([other for other in batch if other != index])
            chosen = [batch[one] for one in (index, *others[: phase.tiles - 1])]
        else:
            others = np.random.randint(len(self), size=phase.tiles - 1)
            chosen = [self._tile(one) for one in (index, *others.tolist())]
        tiles, paths = zip(*chosen, strict=True)
        return compose(tiles, self.size, phase.scale, phase.translate), paths

    def _tile(self, index: int) -> _Named:
        if index in self._cache:
            return self._cache[index]
        info = self.dataset.get_data_info(index)
        image, factors = read_shrunk(info["img_path"], self.size)
        kept = [one for one in info.get("instances", ()) if not one.get("ignore_flag")]
        boxes = np.array([one["bbox"] for one in kept]).reshape(-1, 4) * (factors * 2)
        labels = np.array([one["bbox_label"] for one in kept], np.int64)
        entry = Tile(image, boxes, labels), info["img_path"]
        if self._caching:
            self._cache[index] = entry
        return entry
