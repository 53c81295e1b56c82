"""VQAv2, from its official files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample

from mmunified.errors import UserError, check_choice
from mmunified.unit.data.answers import AnswerDataset
from mmunified.unit.data.files import (
    Paths,
    as_paths,
    checked_images,
    images_by_stem,
    read_names,
    reading_json,
)
from mmunified.unit.data.vqa_answers import soft_scores, with_unknown
from mmunified.unit.tokeniser import MAX_CHARACTERS


def coco_image_ids(path: str | Path) -> set[int]:
    with reading_json(path, "a COCO annotation file") as content:
        return {int(image["id"]) for image in content["images"]}


def read_annotations(path: str | Path) -> dict[int, dict]:
    """By question id: the ``answers``, the ``best`` of them, and the question's two types."""
    with reading_json(path, "a file of VQA annotations") as content:
        return {
            int(one["question_id"]): {
                "answers": [answer["answer"].strip() for answer in one["answers"]],
                "best": str(one.get("multiple_choice_answer", one["answers"][0]["answer"])),
                "answer_type": str(one.get("answer_type", "other")),
                "question_type": str(one.get("question_type", "other")),
            }
            for one in content["annotations"]
        }


@DATASETS.register_module()
class VQADataset(AnswerDataset):
    """Questions about COCO's images.

    Args:
        questions: One official file, or several.
        images: Folders in which the images have their names of 2014 or of 2017.
        answers: The vocabulary's file, with an answer on each line.
        annotations: The answers to each file of questions. A test split has none.
        held_out: A COCO file that lists the validation images of every task.
        split: With ``held_out``: "val" keeps the questions about those, and "train" the others.
    """

    metric = "VQAAccuracy"

    def __init__(
        self,
        questions: Paths,
        images: Paths,
        answers: str,
        annotations: Paths = (),
        held_out: str | None = None,
        split: str = "train",
        **settings: Any,
    ) -> None:
        check_choice("split", split, ("train", "val"))
        self.questions, self.annotations = as_paths(questions), as_paths(annotations)
        self.images, self.answers, self.held_out, self.split = images, answers, held_out, split
        needs_answers = self.annotations or not settings.get("test_mode")
        if needs_answers and len(self.annotations) != len(self.questions):
            raise UserError("VQADataset needs a file of annotations for each file of questions")
        super().__init__(**settings)

    def load_data_list(self) -> list[dict]:
        self._metainfo["classes"] = tuple(with_unknown(read_names(self.answers)))
        self._labels = {name: label for label, name in enumerate(self._metainfo["classes"])}
        numbered = ((stem.rpartition("_")[2], p) for stem, p in images_by_stem(self.images).items())
        paths = {int(number): str(path) for number, path in numbered if number.isdecimal()}
        held_out = coco_image_ids(self.held_out) if self.held_out else None
        rows, image_places = [], {}
        for file, image, row in self._read():
            if held_out is None or (image in held_out) == (self.split == "val"):
                if image not in paths:
                    raise UserError(f"{file} asks about image {image}, not found in {self.images}")
                rows.append({**row, "img_path": paths[image]})
                image_places[paths[image]] = file
        if not rows:
            raise UserError(f"{self.questions[0]} has no {self.split} questions: check held_out")
        checked_images(image_places)
        return rows

    def _read(self) -> Iterator[tuple[Path, int, dict]]:
        for index, file in enumerate(self.questions):
            truths = read_annotations(self.annotations[index]) if self.annotations else None
            with reading_json(file, "a file of VQA questions") as content:
                rows = [
                    (int(one["image_id"]), int(one["question_id"]), one["question"].strip())
                    for one in content["questions"]
                ]
            for image, number, text in rows:
                if len(text) > MAX_CHARACTERS:
                    raise UserError(
                        f"{file}: question {number} is over the limit of {MAX_CHARACTERS:,} "
                        "characters. Shorten it"
                    )
                if truths is not None and number not in truths:
                    raise UserError(
                        f"{self.annotations[index]} does not answer question {number} of {file}: "
                        "give the two files of one split"
                    )
                truth = {} if truths is None else {"truth": truths[number]}
                yield file, image, {"text": (text,), "row_id": number, **truth}

    def add_truth(self, sample: DetDataSample, truth: dict) -> None:
        if self.test_mode:
            sample.set_metainfo({"gt_answers": truth})
            return
        sample.gt_scores = torch.zeros(len(self._metainfo["classes"]))
        for answer, score in soft_scores(truth["answers"], self._labels).items():
            sample.gt_scores[self._labels[answer]] = score
