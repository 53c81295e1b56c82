"""A training set of mosaics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from mmdet.registry import DATASETS
from mmdet.utils import ConfigType, OptConfigType
from mmengine.dataset import Compose

from mmunified.data.transforms import read_shrunk
from mmunified.errors import check_choice
from mmunified.yolor.mosaic import LAYOUTS, Tile, compose, mix_up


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
    ) -> None:
        self.dataset = DATASETS.build(dataset)
        self.pipeline = Compose(pipeline)
        self.size = size
        changes = dict(final or {})
        self.final_share = changes.pop("share", 0.0)
        main = _Phase(tiles, scale, translate, mixup)
        self.phases = (main, replace(main, **changes))
        self._phase = torch.zeros((), dtype=torch.long).share_memory_()  # seen by live workers
        self._caching = len(self) * size * size * 3 <= cache_megabytes * 2**20
        self._cache: dict[int, tuple[Tile, str]] = {}

    @property
    def metainfo(self) -> dict:
        return self.dataset.metainfo

    def get_data_info(self, index: int) -> dict:
        return self.dataset.get_data_info(index)

    def set_epoch(self, epoch: int, max_epochs: int) -> None:
        """Chooses the phase of an epoch, counted from 0."""
        self._phase.fill_(epoch >= max_epochs - round(self.final_share * max_epochs))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict:
        phase = self.phases[int(self._phase)]
        mosaic, paths = self._mosaic(index, phase)
        if np.random.random() < phase.mixup:
            other, other_paths = self._mosaic(np.random.randint(len(self)), phase)
            mosaic, paths = mix_up(mosaic, other), paths + other_paths
        return self.pipeline(
            {
                "img": mosaic.image,
                "img_shape": mosaic.image.shape[:2],
                "img_path": paths[0],
                "mixed_paths": paths,
                "gt_bboxes": mosaic.boxes,
                "gt_bboxes_labels": mosaic.labels,
                "gt_ignore_flags": np.zeros(len(mosaic.labels), bool),  # Stock heads expect them.
            }
        )

    def _mosaic(self, index: int, phase: _Phase) -> tuple[Tile, tuple[str, ...]]:
        indices = [index, *np.random.randint(len(self), size=phase.tiles - 1).tolist()]
        tiles, paths = zip(*map(self._tile, indices), strict=True)
        return compose(tiles, self.size, phase.scale, phase.translate), paths

    def _tile(self, index: int) -> tuple[Tile, str]:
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
