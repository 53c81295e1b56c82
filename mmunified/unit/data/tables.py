"""Tasks whose data is a table: a user's own, GLUE and SNLI-VE."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from mmdet.registry import DATASETS
from mmengine.logging import print_log

from mmunified.data.files import fold
from mmunified.data.images import find_images
from mmunified.errors import UserError, check_choice, listing
from mmunified.unit.data.answers import AnswerDataset
from mmunified.unit.data.files import checked_images, images_by_stem
from mmunified.unit.data.table_files import Row, read_table
from mmunified.unit.tokeniser import MAX_CHARACTERS

ENTAILMENT = ("entailment", "neutral", "contradiction")


def _key(label: str) -> str:
    """Spreadsheets change case, add quotes, and write 1 as 1.0."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label.strip('"').strip()).casefold()


def _field(row: Row, column: str, place: str) -> str:
    if column.lower() not in row:
        raise UserError(f"{place} has no column {column!r}, but {listing([*map(repr, row)])}")
    value = row[column.lower()]
    if not 0 < len(value) <= MAX_CHARACTERS:
        raise UserError(
            f"{place}: {column} must have 1 to {MAX_CHARACTERS:,} characters. Correct or remove "
            "the row"
        )
    return value


def answer_names(answers: Sequence[str] | Mapping[str, str]) -> tuple[str, ...]:
    return tuple(map(str, answers.values() if isinstance(answers, Mapping) else answers))


def table_answers(path: str | Path, label: str) -> list[str]:
    """A table's labels, sorted, each in its first spelling."""
    labels = [_field(row, label, f"{path}:{line}") for line, row in read_table(Path(path))]
    spellings = {_key(one): one.strip('"') for one in reversed(labels)}
    if len(spellings) < 2:
        raise UserError(f"{path} needs two or more different values of {label}: add rows")
    return [spellings[key] for key in sorted(spellings)]


@DATASETS.register_module()
class TableDataset(AnswerDataset):
    """A CSV, TSV or JSONL file, with a sample in each row.

    Args:
        text: The columns of the texts: none, one or two.
        label: The column of the answer. A file to test on may lack it, or leave it blank.
        answers: The labels in the order of the outputs, or a mapping from them to their names.
        image: The column of the image's file name, if there is one.
        images: The folder that those are relative to; by default the table's.
        row_id: The column that names a row in the file of predictions; by default its number.
    """

    metric = "UniTAccuracy"

    def __init__(
        self,
        ann_file: str,
        text: Sequence[str],
        label: str,
        answers: Sequence[str] | Mapping[str, str],
        image: str | None = None,
        images: str | None = None,
        row_id: str = "index",
        **settings: Any,
    ) -> None:
        self.text, self.label, self.row_id = tuple(text), label, row_id
        self.image, self.images = image, images
        self.labels = {_key(str(one)): index for index, one in enumerate(answers)}
        named = {"classes": answer_names(answers), "spellings": tuple(map(str, answers))}
        settings["metainfo"] = {**named, **settings.get("metainfo", {})}
        super().__init__(ann_file=ann_file, **settings)

    def rows(self) -> Iterable[tuple[int, Row]]:
        return read_table(Path(self.ann_file))

    def image_path(self, name: str) -> Path:
        """As on Windows and macOS, a name may differ from the file's in case or stored accents."""
        path = self._folder / PureWindowsPath(name).as_posix()
        alike = [] if os.path.exists(path) else self._by_folded_path.get(fold(str(path)), [])
        return alike[0] if len(alike) == 1 else path

    @property
    def _folder(self) -> Path:
        return Path(self.images) if self.images else Path(self.ann_file).parent

    @cached_property
    def _by_folded_path(self) -> dict[str, list[Path]]:
        paths: dict[str, list[Path]] = {}
        for path in find_images(self._folder):
            paths.setdefault(fold(str(path)), []).append(path)
        return paths

    def load_data_list(self) -> list[dict]:
        samples: list[dict] = []
        image_places: dict[str, str] = {}
        for line, row in self.rows():
            place = f"{self.ann_file}:{line}"
            sample: dict[str, Any] = {
                "text": tuple(_field(row, column, place) for column in self.text),
                "row_id": row.get(self.row_id.lower(), str(len(samples))),
            }
            if self.image:
                sample["img_path"] = str(self.image_path(_field(row, self.image, place)))
                image_places.setdefault(sample["img_path"], place)
            if not self.test_mode or row.get(self.label.lower()):
                label = _field(row, self.label, place)
                if _key(label) not in self.labels:
                    known = listing(self._metainfo["spellings"])
                    raise UserError(f"{place}: the label {label!r} is not among {known}")
                sample["truth"] = self.labels[_key(label)]
            samples.append(sample)
        if not samples:
            raise UserError(f"{self.ann_file} has no rows under its header")
        checked_images(image_places)
        return samples


class _Glue(NamedTuple):
    text: tuple[str, ...]
    label: str
    answers: Sequence[str] | dict[str, str]
    row_id: str = "index"


GLUE = {
    "SST-2": _Glue(("sentence",), "label", {"0": "negative", "1": "positive"}),
    "QNLI": _Glue(("question", "sentence"), "label", ("entailment", "not_entailment")),
    "MNLI": _Glue(("sentence1", "sentence2"), "gold_label", ENTAILMENT),
    "QQP": _Glue(
        ("question1", "question2"), "is_duplicate", {"0": "different", "1": "duplicate"}, "id"
    ),
}


@DATASETS.register_module()
class GlueDataset(TableDataset):
    """``ROOT/NAME/SPLIT.tsv``. Rows that lack a field are left out, with a warning."""

    def __init__(self, root: str, name: str, split: str = "train", **settings: Any) -> None:
        check_choice("name", name, GLUE)
        suffix = {"matched": "-m", "mismatched": "-mm"}.get(split.partition("_")[2], "")
        super().__init__(f"{root}/{name}/{split}.tsv", **GLUE[name]._asdict(), **settings)
        self._metainfo["submission"] = name + suffix

    def rows(self) -> Iterator[tuple[int, Row]]:
        skipped: list[int] = []
        for line, row in read_table(Path(self.ann_file), skipped):
            if self.label not in row:  # A submission must answer every row.
                yield line, {column: value or "." for column, value in row.items()}
            elif all(row.get(column) != "" for column in (*self.text, self.label)):
                yield line, row
            else:
                skipped.append(line)
        if skipped:
            lines = listing([*map(str, skipped)], 5)
            message = f"{self.ann_file}: left out the lines that lack a field: {lines}"
            print_log(message, "current", logging.WARNING)


@DATASETS.register_module()
class SnliVeDataset(TableDataset):
    """SNLI-VE's JSONL files, or e-SNLI-VE's CSV. The caption, ``sentence1``, is never read."""

    def __init__(self, ann_file: str, images: str, **settings: Any) -> None:
        columns = (["sentence2"], "gold_label", ENTAILMENT, "Flickr30K_ID", images, "pairID")
        super().__init__(ann_file, *columns, **settings)

    def rows(self) -> Iterator[tuple[int, Row]]:
        self._paths = images_by_stem(str(self.images))
        aliases = {
            "flikr30kid": "flickr30k_id",
            "flickr30kid": "flickr30k_id",
            "hypothesis": "sentence2",
        }
        for line, row in super().rows():
            yield line, {aliases.get(column, column): value for column, value in row.items()}

    def image_path(self, name: str) -> Path:
        return self._paths.get(Path(name).stem) or super().image_path(name)
