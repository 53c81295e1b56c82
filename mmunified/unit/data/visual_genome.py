"""Visual Genome's boxes with their attributes, in COCO's layout."""

import math
from pathlib import Path, PureWindowsPath
from typing import Any

from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS

from mmunified.data.coco import plain_id
from mmunified.data.findings import Findings
from mmunified.errors import UserError
from mmunified.unit.data.files import (
    Paths,
    checked_images,
    images_by_stem,
    read_names,
    reading_json,
    warn_of,
)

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
        findings = Findings()
        with reading_json(self.ann_file, "Visual Genome in COCO's layout") as content:
            names = dict(sorted((int(c["id"]), str(c["name"])) for c in content["categories"]))
            labels = {number: label for label, number in enumerate(names)}
            rows = self._images(content["images"], findings)
            for index, one in enumerate(content["annotations"]):
                row, label = rows.get(plain_id(one["image_id"])), labels[int(one["category_id"])]
                if row and (box := self._box(one, label, len(attributes), row)):
                    row["instances"].append(box)
                else:
                    where = f"{self.ann_file}: annotations[{index}]"
                    findings.add("dropped", "boxes with no area in a usable image", where)
        warn_of(findings)
        if not rows:
            raise UserError(f"{self.ann_file} lists no usable images")
        self._metainfo.update(
            classes=tuple(names.values()), category_ids=list(names), attributes=attributes
        )
        return list(rows.values())

    def _images(self, records: list[dict], findings: Findings) -> dict[int | str, dict]:
        """A row without boxes for each image, by its id."""
        paths = images_by_stem(self.images)
        files: dict[int | str, str] = {}
        for image in records:
            number = plain_id(image["id"])
            path = paths.get(PureWindowsPath(image["file_name"]).stem)
            if path is None:
                raise UserError(f"{self.ann_file}: {image['file_name']} is not in {self.images}")
            if files.setdefault(number, str(path)) != str(path):
                raise ValueError(f"two images have the id {number}")
        facts = checked_images(dict.fromkeys(files.values(), self.ann_file))
        rows: dict[int | str, dict] = {}
        for image in records:
            number = plain_id(image["id"])
            size = dict(zip(("width", "height"), facts[files[number]], strict=False))
            if all(abs(float(image.get(key) or side) - side) <= 1 for key, side in size.items()):
                rows[number] = dict(img_path=files[number], img_id=number, instances=[], **size)
            else:
                reason = "images of another size than their labels declare"
                findings.add("dropped", reason, files[number])
        return rows

    def _box(self, one: dict, label: int, num_attributes: int, image: dict) -> dict | None:
        x, y, width, height = map(float, one["bbox"])
        x1, y1 = max(x, 0), max(y, 0)
        x2, y2 = min(x + width, image["width"]), min(y + height, image["height"])
        if not (x1 < x2 and y1 < y2 and math.isfinite(x + y + width + height)):
            return None
        ids = [int(n) - 1 for n in one.get("attribute_ids_max16", ()) if n > 0][:MAX_ATTRIBUTES]
        if max(ids, default=0) >= num_attributes:
            raise UserError(
                f"{self.ann_file} has attribute {max(ids) + 1}, and {self.attributes} names only "
                f"{num_attributes}: give the list that the file was made with"
            )
        row = [label, *ids, *[-1] * (MAX_ATTRIBUTES - len(ids))]
        return {
            "bbox": [x1, y1, x2, y2],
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
