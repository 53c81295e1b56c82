"""Data sets of plain images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample
from mmdet.utils import ConfigType
from mmengine.dataset import BaseDataset
from mmengine.logging import print_log
from torch import Tensor

from mmunified.cpc.folder import read_images
from mmunified.data.images import read_reduced
from mmunified.data.transforms import resize_long_side


def sets_with_images(dataset: Any) -> list:
    """The data set itself or, if it has several ``tasks``, those that are not text alone."""
    sets = getattr(dataset, "tasks", {"": dataset}).values()
    return [one for one in sets if len(one) and one.get_data_info(0).get("img_path")]


def image_paths(dataset: Any) -> list[Path]:
    """The files of any mmdet data set, each once."""
    sets = sets_with_images(dataset)
    paths = (one.get_data_info(index)["img_path"] for one in sets for index in range(len(one)))
    return [Path(path) for path in dict.fromkeys(paths)]


class ResizedImages:
    """Image files as (3, H, W) uint8 BGR. If all fit in the cache, each process keeps them.

    Args:
        size: The side of the square that each image is squeezed to.
        min_side: If set, images instead keep their shape: ``size`` is the long side, unless that
            would leave the other below ``min_side``.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        size: int,
        min_side: int | None = None,
        cache_megabytes: int = 1024,
    ) -> None:
        self.paths = np.array([str(path) for path in paths])  # Loader workers would copy a list.
        self.size, self.min_side = size, min_side
        self._cache: dict[int, Tensor] = {}
        self._caching = len(self) * size * size * 3 <= cache_megabytes * 2**20

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        if index in self._cache:
            return self._cache[index]
        pixels, _ = read_reduced(self.paths[index], self.size, self.min_side or self.size)
        image = torch.from_numpy(self._resize(pixels)).permute(2, 0, 1)
        if self._caching:
            self._cache[index] = image
        return image

    def _resize(self, image: np.ndarray) -> np.ndarray:
        if self.min_side is None:
            return cv2.resize(image, (self.size, self.size), interpolation=cv2.INTER_AREA)
        short, long = sorted(image.shape[:2])
        return resize_long_side(image, max(self.size, -(-self.min_side * long // short)))[0]


@DATASETS.register_module()
class ImageFolderDataset(BaseDataset):
    """One split of a folder of images, as ``read_images`` reads it, without labels.

    Args:
        limit: At most this many images, evenly spaced.
    """

    METAINFO = {"classes": ()}

    def __init__(
        self, source: str, split: str = "train", limit: int | None = None, **kwargs: Any
    ) -> None:
        self.source, self.split, self.limit = source, split, limit
        super().__init__(**kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        folder = read_images(self.source)
        pictures = folder.split(self.split)
        if self.limit:
            pictures = pictures[:: -(-len(pictures) // self.limit)]
        if not self.test_mode:
            print_log(folder.report(), logger="current")
        self.fingerprints = [picture.fingerprint for picture in pictures]
        return [dict(img_path=str(one.path), img_id=index) for index, one in enumerate(pictures)]


@DATASETS.register_module()
class ResizedDataset:
    """Wraps any mmdet data set for pretraining: its images as squares of ``size``, cached.

    There is no pipeline, as the model crops and augments on its own device.
    """

    metainfo: dict[str, Any] = {"classes": ()}

    def __init__(self, dataset: ConfigType, size: int, cache_megabytes: int = 1024) -> None:
        self.dataset = DATASETS.build(dataset)
        self.images = ResizedImages(image_paths(self.dataset), size, None, cache_megabytes)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = DetDataSample(metainfo={"img_path": str(self.images.paths[index])})
        return {"inputs": self.images[index], "data_samples": sample}
