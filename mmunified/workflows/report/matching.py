"""Which detection found which labelled object, by COCO's rules at one IoU.

An image has G labelled objects and D detections. Boxes are x1, y1, x2, y2 in its own pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric
from pycocotools.mask import iou

from mmunified.ops.boxes import to_xywh

IOU = 0.5
NOTHING = -1


@dataclass(frozen=True)
class MatchedImage:
    """Crowd regions, and the detections that they excuse, are left out.

    Detections choose in falling order of score, so the matches hold at any score threshold.
    """

    path: str
    truth_boxes: np.ndarray  # (G, 4)
    truth_labels: np.ndarray  # (G,)
    boxes: np.ndarray  # (D, 4)
    labels: np.ndarray  # (D,)
    scores: np.ndarray  # (D,), falling
    found: np.ndarray  # (D,): the index of an object of the same class, or NOTHING

    @classmethod
    def of(cls, sample: dict) -> "MatchedImage":
        """From a tested sample, with the data set's ``instances``."""
        truth, predicted = sample["instances"], sample["pred_instances"]
        truth_boxes = np.reshape([one["bbox"] for one in truth], (-1, 4))
        truth_labels = np.array([one["bbox_label"] for one in truth], int)
        crowd = np.array([one.get("ignore_flag", 0) for one in truth], bool)
        order = predicted["scores"].argsort(descending=True, stable=True)
        boxes, labels, scores = (
            predicted[key][order].cpu().numpy() for key in ("bboxes", "labels", "scores")
        )
        overlaps = _overlaps(boxes, truth_boxes, crowd) * (labels[:, None] == truth_labels)
        found = _choose_in_turn(overlaps[:, ~crowd])
        kept = (found != NOTHING) | (overlaps[:, crowd] < IOU).all(1)
        detections = (column[kept] for column in (boxes, labels, scores, found))
        return cls(sample["img_path"], truth_boxes[~crowd], truth_labels[~crowd], *detections)

    def pairs(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """The object of each detection that scores ``threshold``, and the objects left over.

        A detection that found none of its class takes a missed object that it lies on, if any.
        """
        objects = self.found[self.scores >= np.float64(threshold)]
        wrong = (objects == NOTHING).nonzero()[0]
        missed = np.setdiff1d(np.arange(len(self.truth_labels)), objects)
        taken = _choose_in_turn(_overlaps(self.boxes[wrong], self.truth_boxes[missed]))
        objects[wrong[taken != NOTHING]] = missed[taken[taken != NOTHING]]
        return objects, np.setdiff1d(missed, objects)


class MatchRecorder(BaseMetric):
    """Rides along with a test's metrics, and keeps each image's matches in ``images``."""

    default_prefix = "report"

    def __init__(self) -> None:
        super().__init__()
        self.images: list[MatchedImage] = []

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            detects = {"instances", "pred_instances", "img_path"} <= sample.keys()
            self.results.append(MatchedImage.of(sample) if detects else None)

    def compute_metrics(self, results: list) -> dict:
        self.images = [image for image in results if image]
        return {}


def _overlaps(boxes: np.ndarray, truth: np.ndarray, crowd: np.ndarray | None = None) -> np.ndarray:
    """(D, G) IoU. With a crowd region, it is the share of the detection that lies inside."""
    flags = np.zeros(len(truth), bool) if crowd is None else crowd
    overlaps = iou(to_xywh(boxes), to_xywh(truth), flags.astype(np.uint8))
    return np.reshape(overlaps, (len(boxes), len(truth)))


def _choose_in_turn(overlaps: np.ndarray) -> np.ndarray:
    """Each row takes the free column that it overlaps most, the last among equals, or NOTHING."""
    chosen, free = np.full(len(overlaps), NOTHING), np.ones(overlaps.shape[1], bool)
    for row in np.flatnonzero((overlaps >= IOU).any(1)):
        offers = overlaps[row] * free
        best = len(offers) - 1 - offers[::-1].argmax()
        if offers[best] >= IOU:
            chosen[row], free[best] = best, False
    return chosen
