"""The mmdet data set for a user's folder."""

import colorsys
import logging
import os
import statistics
from contextlib import suppress
from typing import Any

from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS
from mmengine.logging import print_log

from mmunified.data.files import paused_collector
from mmunified.data.labelled import LabelledData
from mmunified.data.proposal_matching import proposals_of_split
from mmunified.data.reading import read_data
from mmunified.errors import UserError, listing


def class_colour(label: int) -> tuple[int, int, int]:
    """A bright RGB colour. Steps of the golden ratio keep neighbouring classes far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * 0.618034) % 1, 0.8, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


@DATASETS.register_module()
class FolderDataset(BaseDetDataset):
    """One split of a COCO, Pascal VOC or YOLO data set, as `read_data` reads it.

    Args:
        source: A folder or an annotation file, relative to `data_root` if that is given.
        split: 'train', 'val', 'test', 'trainval', or 'all' for every image once.
        split_seed: Chooses the validation images if the data has none.

    With `metainfo=dict(classes=...)`, labels are mapped to those classes by name. A `proposal_file`
    may be in any format of `read_proposals`, and `{split}` in its path stands for the split.
    """

    def __init__(
        self, source: str, split: str = "train", split_seed: int = 0, **kwargs: Any
    ) -> None:
        self.source = os.path.join(kwargs.get("data_root") or "", source)
        self.split = split
        self.split_seed = split_seed
        self._classes = self._load_metainfo(kwargs.get("metainfo")).get("classes")
        super().__init__(**kwargs)

    @property
    def metainfo(self) -> dict[str, Any]:
        # Wrappers ask a lazily built set for its classes. So do inferencers, far from the data.
        if "classes" not in self._metainfo:
            with suppress(UserError):  # Loading the set raises it again.
                self._describe(self._read())
        return super().metainfo

    def full_init(self) -> None:
        with paused_collector():
            super().full_init()

    def load_data_list(self) -> list[dict[str, Any]]:
        data = self._read()
        samples = data.split(self.split)
        self._describe(data)
        sides = [max(sample.width, sample.height) for sample in samples]
        self._metainfo["image_side"] = statistics.median_low(sides or [0])  # for cutting tiles
        self.fingerprints = [sample.fingerprint for sample in samples]
        if self.split in ("train", "trainval", "all") and not self.test_mode:
            print_log(data.report(), logger="current")
            self._refuse_unlearnable(data)
        elif data.unused_names:
            message = f"Boxes of other classes are left out: {listing(data.unused_names)}"
            print_log(message, logger="current", level=logging.WARNING)

        ids = [sample.image_id for sample in samples]
        if None in ids or len(set(ids)) < len(ids):
            ids = list(range(1, len(samples) + 1))
        prompts = dict(text=data.classes, caption_prompt=self.caption_prompt, custom_entities=True)
        return [
            dict(
                img_path=str(sample.path),
                img_id=image_id,
                height=sample.height,
                width=sample.width,
                instances=sample.instance_dicts(),
                **(prompts if self.return_classes else {}),
            )
            for sample, image_id in zip(samples, ids, strict=True)
        ]

    def load_proposals(self) -> None:
        path = os.path.join(self.data_root or "", self.proposal_file)
        matched = proposals_of_split(path, self._read(), self.split)
        for info, proposals in zip(self.data_list, matched, strict=True):
            info["proposals"] = proposals

    def filter_data(self) -> list[dict[str, Any]]:
        """Apply mmdet's `filter_cfg`, with its `min_size` and `filter_empty_gt`."""
        if self.test_mode or not self.filter_cfg:
            return self.data_list
        kept = [
            info
            for info in self.data_list
            if min(info["width"], info["height"]) >= self.filter_cfg.get("min_size", 0)
            and (info["instances"] or not self.filter_cfg.get("filter_empty_gt"))
        ]
        if not kept:
            raise UserError(f"filter_cfg={self.filter_cfg} leaves no image of {self.source}.")
        return kept

    def _read(self) -> LabelledData:
        return read_data(self.source, self._classes, self.split_seed)

    def _describe(self, data: LabelledData) -> None:
        self._metainfo.update(classes=data.classes, category_ids=data.category_ids(self.split))
        self._metainfo.setdefault("palette", [class_colour(n) for n in range(len(data.classes))])

    def _refuse_unlearnable(self, data: LabelledData) -> None:
        if data.absent_classes and data.unused_names:
            raise UserError(
                f"{self.source} has no class {listing(data.absent_classes)}, but has "
                f"{listing(data.unused_names)}. Correct the names in metainfo's classes, or leave "
                "them out to use the data's own."
            )
        if not any(sample.labels() for sample in data.split(self.split)):
            raise UserError(
                f"The {self.split!r} split of {self.source} has no boxes of "
                f"{listing(data.classes)}. Label some, or ask for other classes."
            )
