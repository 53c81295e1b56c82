"""The figures of a report. There are K classes and T score thresholds."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mmunified.workflows.report.matching import NOTHING, MatchedImage

# Round values, so that `predict --score` with the printed one gives the same detections.
THRESHOLDS = np.concatenate([np.arange(1, 10) / 1000, np.arange(1, 100) / 100])


def rates(
    correct: np.ndarray, detected: np.ndarray, objects: np.ndarray | np.integer
) -> dict[str, np.ndarray]:
    """Precision, recall and F1 from counts. Where there is nothing to count, NaN."""
    with np.errstate(invalid="ignore"):
        return {
            "precision": correct / detected,
            "recall": correct / objects,
            "f1": 2 * correct / (detected + objects),
        }


def best_index(f1: np.ndarray) -> int:
    """Of (T,) scores. The middle one of equals leaves the most room on both sides."""
    f1 = np.nan_to_num(f1)
    best = (f1 == f1.max()).nonzero()[0]
    return int(best[len(best) // 2])


class Analysis:
    """What a detector got right and wrong, at the threshold with the best F1 over all objects.

    Attributes:
        objects: (K,) labelled objects.
        detected, correct: (K, T) detections that reach each threshold, and the right ones.
        overall: ``rates`` over all classes, (T,) each.
        best: The index of ``threshold``.
    """

    def __init__(self, images: Sequence[MatchedImage], classes: Sequence[str]) -> None:
        self.images, self.classes = images, classes
        truth, labels, scores, found = (
            np.concatenate([getattr(image, name) for image in images])
            for name in ("truth_labels", "labels", "scores", "found")
        )
        self.objects = np.bincount(truth, minlength=len(classes))
        self.detected = self._reaching(labels, scores)
        self.correct = self._reaching(labels[found != NOTHING], scores[found != NOTHING])
        self.overall = rates(self.correct.sum(0), self.detected.sum(0), self.objects.sum())
        self.best = best_index(self.overall["f1"])
        self.threshold = float(THRESHOLDS[self.best])

    def summary(self) -> dict[str, float | None] | None:
        """The threshold as ``score``, with its rates. None if no threshold finds anything."""
        if not self.correct.any():
            return None
        return {"score": self.threshold} | _at(self.overall, self.best)

    def per_class(self) -> list[dict]:
        """Counts and rates at the threshold, and the class's own best threshold."""
        rows = []
        for label, name in enumerate(self.classes):
            correct, detected = self.correct[label], self.detected[label]
            own = rates(correct, detected, self.objects[label])
            rows.append(
                {
                    "name": name,
                    "objects": int(self.objects[label]),
                    "false": int((detected - correct)[self.best]),
                    "missed": int(self.objects[label] - correct[self.best]),
                    **_at(own, self.best),
                    "score": float(THRESHOLDS[best_index(own["f1"])]) if correct.any() else None,
                }
            )
        return rows

    @cached_property
    def outcomes(self) -> list[Counter[tuple[int, int]]]:
        """For each image, the counts of (labelled class, detected class). Either may be NOTHING."""
        outcomes = []
        for image in self.images:
            objects, missed = image.pairs(self.threshold)
            truth = np.append(image.truth_labels, NOTHING)  # which the index NOTHING picks
            pairs = Counter(zip(truth[objects].tolist(), image.labels.tolist(), strict=False))
            pairs.update((label, NOTHING) for label in truth[missed].tolist())
            outcomes.append(pairs)
        return outcomes

    def confusion(self) -> Counter[tuple[int, int]]:
        """``outcomes`` over all images."""
        total: Counter[tuple[int, int]] = Counter()
        for pairs in self.outcomes:
            total.update(pairs)
        return total

    def worst(self, limit: int) -> list[MatchedImage]:
        """The images with the most errors."""
        errors = [sum(n for (a, b), n in pairs.items() if a != b) for pairs in self.outcomes]
        order = sorted(range(len(errors)), key=lambda index: -errors[index])
        return [self.images[index] for index in order[:limit] if errors[index]]

    def _reaching(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        counts = np.zeros((len(self.classes), len(THRESHOLDS) + 1), int)
        np.add.at(counts, (labels, np.searchsorted(THRESHOLDS, scores, side="right")), 1)
        return counts[:, :0:-1].cumsum(1)[:, ::-1]


def _at(curves: dict[str, np.ndarray], index: int) -> dict[str, float | None]:
    return {name: None if np.isnan(v[index]) else float(v[index]) for name, v in curves.items()}
