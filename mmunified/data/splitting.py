"""Keeping evaluation apart from training, and making a validation split where there is none."""

import random
import re
from collections import Counter, defaultdict

from mmunified.data.findings import Findings
from mmunified.data.records import Sample

VALIDATION_SHARE = 0.2
MAX_VALIDATION_IMAGES = 5000


def separate(splits: dict[str, list[Sample]], findings: Findings) -> dict[str, list[Sample]]:
    """Drop splits with no boxes, and take copies of evaluation images out of training."""
    kept = {}
    for name, samples in splits.items():
        if any(sample.labels() for sample in samples):
            kept[name] = samples
        else:
            findings.add("dropped", "splits with no usable boxes", name)
    for name in ("val", "test"):
        if "train" not in kept or name not in kept:
            continue
        evaluated = {sample.content for sample in kept[name]}
        rest = [sample for sample in kept["train"] if sample.content not in evaluated]
        if not any(sample.labels() for sample in rest):
            findings.add("dropped", "splits that repeat the training images", name)
            del kept[name]
            continue
        for sample in kept["train"]:
            if sample.content in evaluated:
                findings.add("dropped", f"training images that are also in {name}", sample.path)
        kept["train"] = rest
    validated = {sample.content for sample in kept.get("val", [])}
    for sample in kept.get("test", []):
        if sample.content in validated:
            findings.add("suspicious", "test images that are also in val", sample.path)
    return kept


def hold_out(samples: list[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
    """Split into training and validation, which is empty if no labelled image can be spared.

    Versions of one photograph stay together, and half of each class's photographs stay in training.
    """
    groups = _photographs(samples)
    random.Random(seed).shuffle(groups)
    labels = [{label for sample in group for label in sample.labels()} for group in groups]
    total = Counter(label for group_labels in labels for label in group_labels)
    taken: Counter[int] = Counter()
    chosen: dict[int, None] = {}
    room = min(max(1, round(VALIDATION_SHARE * len(samples))), MAX_VALIDATION_IMAGES)
    # The first pass only adds classes that validation lacks, so that rare ones get a score.
    for only_new_classes in (True, False):
        for index, group_labels in enumerate(labels):
            if room <= 0 or index in chosen:
                continue
            if only_new_classes and all(taken[label] for label in group_labels):
                continue
            if all(2 * (taken[label] + 1) <= total[label] for label in group_labels):
                chosen[index] = None
                taken.update(group_labels)
                room -= len(groups[index])
    held = {sample.path for index in chosen for sample in groups[index]} if taken else set()
    return [s for s in samples if s.path not in held], [s for s in samples if s.path in held]


def _photographs(samples: list[Sample]) -> list[list[Sample]]:
    """Samples grouped with their copies, and with Roboflow's augmented versions of them."""
    groups = defaultdict(list)
    origins: dict[object, object] = {}
    for sample in sorted(samples, key=lambda sample: str(sample.path)):
        augmented = re.fullmatch(r"(.+)\.rf\.[0-9a-zA-Z]+", sample.path.stem)
        origin = origins.setdefault(sample.content, augmented[1] if augmented else sample.content)
        groups[origin].append(sample)
    return list(groups.values())
