"""Masks for ``FastCocoMetric``."""

from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np

from mmunified.ops.masks import encode, run_lengths

Masks = tuple[list[dict], list[dict]]  # one image's truth and detections, run-length encoded


def encoded_masks(sample: dict) -> Masks | None:
    """A sample's masks, if the model gave some and every object has one."""
    found = sample["pred_instances"].get("masks")
    if found is None or not all(one.get("mask") for one in sample["instances"]):
        return None
    truth = [run_lengths(one["mask"], *sample["ori_shape"][:2]) for one in sample["instances"]]
    return truth, [encode(mask.cpu().numpy()) for mask in found]


def mask_evaluation(
    truths: Sequence[np.ndarray], found: Sequence[np.ndarray], masks: Sequence[Masks], classes: int
) -> Any:
    """hotcoco's evaluation. The rows are those of ``FastCocoMetric``, image by image."""
    images, results = [], []
    objects: list[dict] = []
    for image, (truth, detections, (true_masks, own_masks)) in enumerate(
        zip(truths, found, masks, strict=True), start=1
    ):
        height, width = next(iter(true_masks + own_masks), {"size": (1, 1)})["size"]
        images.append({"id": image, "height": height, "width": width})
        for (*box, label, area, crowd), mask in zip(truth.tolist(), true_masks, strict=True):
            facts = {"id": len(objects) + 1, "bbox": box, "area": area, "iscrowd": int(crowd)}
            objects.append(_record(image, label, mask) | facts)
        for (*_, score, label), mask in zip(detections.tolist(), own_masks, strict=True):
            results.append(_record(image, label, mask) | {"score": score})
    categories = [{"id": label, "name": str(label)} for label in range(1, classes + 1)]
    ground = hotcoco.COCO({"images": images, "categories": categories, "annotations": objects})
    return hotcoco.COCOeval(ground, ground.load_res(results), "segm")


def _record(image: int, label: float, mask: dict) -> dict:
    return {"image_id": image, "category_id": int(label) + 1, "segmentation": mask}
