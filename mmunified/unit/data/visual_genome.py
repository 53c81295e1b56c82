"""Visual Genome's boxes with their attributes, in COCO's layout."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS

from mmunified.errors import UserError
from mmunified.unit.data.files import Paths, images_by_stem, read_names, reading_json

MAX_ATTRIBUTES = 16  # of a box


def read_synonyms(path: str | Path) -> list[list[str]]:
    """The names of each class, which a line separates by commas."""
    return [[name.strip() for name in line.split(",")] for line in read_names(path)]


@DATASETS.register_module()
class VisualGenomeDataset(BaseDetDataset):
    """A COCO file whose boxes have ``attribute_ids_max16``. It adds ``gt_instances.attributes``.

    In training, each label is a row of the class and its attributes while it passes the pipeline.
    So any of mmdet's crops and filters keeps attributes with their boxes.

    Args:
        images: The folders that hold the images.
        attributes: The file of attribute names. The first has id 1.
    """

    def __init__(self, ann_file: str, images: Paths, attributes: str, **settings: Any) -> None:
        self.images, self.attributes = images, attributes
        super().__init__(ann_file=ann_file, **settings)

    def load_data_list(self) -> list[dict]:
        attributes = tuple(names[0] for names in read_synonyms(self.attributes))
        paths, boxes = images_by_stem(self.images), defaultdict(list)
        with reading_json(self.ann_file, "Visual Genome in COCO's layout") as content:
            names = dict(sorted((int(c["id"]), str(c["name"])) for c in content["categories"]))
            labels = {number: label for label, number in enumerate(names)}
            for one in content["annotations"]:
                if box := self._box(one, labels[one["category_id"]], len(attributes)):
                    boxes[one["image_id"]].append(box)
            rows = []
            for image in content["images"]:
                path = paths.get(Path(image["file_name"]).stem)
                if path is None:
                    raise UserError(
                        f"{self.ann_file}: {image['file_name']} is not in {self.images}"
                    )
                number = image["id"]
                rows.append({"img_path": str(path), "img_id": number, "instances": boxes[number]})
        if not rows:
            raise UserError(f"{self.ann_file} lists no images")
        self._metainfo.update(
            classes=tuple(names.values()), category_ids=list(names), attributes=attributes
        )
        return rows

    def _box(self, one: dict, label: int, num_attributes: int) -> dict | None:
        x, y, width, height = map(float, one["bbox"])
        if not (width > 0 and height > 0 and math.isfinite(x + y + width + height)):
            return None
        ids = [int(n) - 1 for n in one.get("attribute_ids_max16", ()) if n > 0][:MAX_ATTRIBUTES]
        if max(ids, default=0) >= num_attributes:
            raise UserError(
                f"{self.ann_file} has attribute {max(ids) + 1}, and {self.attributes} names only "
                f"{num_attributes}: give the list that the file was made with"
            )
        row = [label, *ids, *[-1] * (MAX_ATTRIBUTES - len(ids))]
        return {
            "bbox": [x, y, x + width, y + height],
            "bbox_label": label if self.test_mode else row,
            "ignore_flag": int(one.get("iscrowd", 0)),
            "area": float(one.get("area", width * height)),
        }

    def prepare_data(self, idx: int) -> Any:
        packed = super().prepare_data(idx)
        if not self.test_mode and packed and "data_samples" in packed:
            truth = packed["data_samples"].gt_instances
            rows = truth.labels.reshape(-1, 1 + MAX_ATTRIBUTES)
            truth.labels, truth.attributes = rows[:, 0], rows[:, 1:]
        return packed
