"""A data set after reading, and its description for programs and for people."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmunified.data.findings import Findings
from mmunified.data.records import INSTANCE, Sample
from mmunified.errors import UserError, listing, printable


@dataclass(frozen=True)
class LabelledData:
    """Labelled images by split. Treat it as read-only: calls to `read_data` share the samples.

    Attributes:
        everything: Each image once, including any that `splits` leave out as copies.
        held_out_seed: The seed with which 'val' was taken from 'train', if the data had none.
        absent_classes: Classes that were asked for and that the data does not name.
        unused_names: The data's classes that have boxes and were not asked for.
    """

    source: Path
    root: Path
    format: str
    classes: tuple[str, ...]
    splits: dict[str, list[Sample]]
    everything: list[Sample]
    findings: Findings
    file_category_ids: dict[str, dict[int, int]]
    held_out_seed: int | None = None
    absent_classes: tuple[str, ...] = ()
    unused_names: tuple[str, ...] = ()

    def split(self, name: str) -> list[Sample]:
        """One of `splits`, 'trainval' for those two together, or 'all' for every image."""
        if name == "all":
            return self.everything
        if name == "trainval" and "train" in self.splits:
            return list({s.path: s for s in self.splits["train"] + self.splits["val"]}.values())
        if name not in self.splits:
            known = ", ".join(self.splits)
            advice = "Use one of those, or 'all' for every image."
            if name == "train":
                advice = (
                    "To train, give data that has a 'train' split, or whose names show no split."
                )
            raise UserError(
                "\n".join(
                    [f"{self.source} has no {name!r} split, only {known}. {advice}"]
                    + self._finding_lines()
                )
            )
        return self.splits[name]

    def category_ids(self, split: str) -> list[int]:
        """Each class's id in the split's COCO file. Other classes get the next free ids."""
        ids = self.file_category_ids.get(split) or next(iter(self.file_category_ids.values()), {})
        free = max(ids.values(), default=0) + 1
        spare = iter(range(free, free + len(self.classes)))
        return [ids[label] if label in ids else next(spare) for label in range(len(self.classes))]

    def most_objects(self) -> int:
        """The number of boxes in the most crowded image."""
        return int(max(np.count_nonzero(s.instances["label"] >= 0) for s in self.everything))

    def summary(self) -> dict[str, Any]:
        return dict(
            source=str(self.source),
            format=self.format,
            classes=list(self.classes),
            splits={name: self._count(samples) for name, samples in self.splits.items()},
            held_out_seed=self.held_out_seed,
            findings=[
                record | {"examples": [self._shorten(text) for text in record["examples"]]}
                for record in self.findings.records()
            ],
        )

    def report(self) -> str:
        splits = self.summary()["splits"]
        lines = [f"{self.source}: {self.format} labels, {len(self.classes):,} classes"]
        for name, counts in splits.items():
            line = f"  {name:<5} {counts['images']:>7,} images {counts['boxes']:>9,} boxes"
            if counts["ignored"]:
                line += f" ({counts['ignored']:,} crowd or difficult)"
            if counts["background"]:
                line += f", {counts['background']:,} without objects"
            if name == "val" and self.held_out_seed is not None:
                line += f", held out from train with seed {self.held_out_seed}"
            lines.append(line)
        first, counts = next(iter(splits.items()))
        per_class = sorted(counts["per_class"].items(), key=lambda item: -item[1])
        lines.append(f"Boxes in {first}: {listing([f'{n} {count:,}' for n, count in per_class])}")
        return printable("\n".join(lines + self._finding_lines()))

    def _count(self, samples: list[Sample]) -> dict[str, Any]:
        instances = np.frombuffer(b"".join(s.instances.tobytes() for s in samples), INSTANCE)
        instances = instances[instances["label"] >= 0]
        per_class = np.bincount(instances["label"], minlength=len(self.classes)).tolist()
        return dict(
            images=len(samples),
            boxes=len(instances),
            ignored=int(instances["ignore"].sum()),
            background=sum(not sample.labels() for sample in samples),
            per_class=dict(zip(self.classes, per_class, strict=True)),
        )

    def _finding_lines(self) -> list[str]:
        return [self._shorten(line) for line in self.findings.lines()]

    def _shorten(self, text: str) -> str:
        return text.replace(f"{self.root}{os.sep}", "")
