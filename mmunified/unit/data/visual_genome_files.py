"""Converts Visual Genome's raw files: boxes to COCO's layout, and questions to VQA's."""

import json
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from mmunified.data.inspection import inspect_image
from mmunified.engine.saving import replacing
from mmunified.errors import UserError
from mmunified.unit.data.files import Paths, as_paths, images_by_stem, reading_json
from mmunified.unit.data.table_files import read_table
from mmunified.unit.data.visual_genome import MAX_ATTRIBUTES, read_synonyms
from mmunified.unit.data.vqa import coco_image_ids
from mmunified.unit.data.vqa_answers import official_form

_VALIDATION_STEP = 20  # without COCO's split


def _clean(name: str) -> str:
    return " ".join(name.lower().split()).removesuffix(".").strip()


class Vocabulary:
    """The ids, from 1, of the names in ``objects_vocab.txt`` and ``attributes_vocab.txt``."""

    def __init__(self, folder: Path) -> None:
        lists = [read_synonyms(folder / f"{kind}_vocab.txt") for kind in ("objects", "attributes")]
        self.categories = [{"id": n, "name": names[0]} for n, names in enumerate(lists[0], 1)]
        self.objects, self.attributes = (
            {name: number for number, names in enumerate(lines, 1) for name in names}
            for lines in lists
        )

    def ids(self, name: str, attributes: list[str]) -> tuple[int | None, list[int]]:
        """The class, if it is known, and the known attributes. "Red car" is a car that is red."""
        words, phrases = _clean(name).split(), [*map(_clean, attributes)]
        while (
            len(words) > 1 and " ".join(words) not in self.objects and words[0] in self.attributes
        ):
            phrases.append(words.pop(0))
        parts = [
            part
            for phrase in phrases
            for part in ([phrase] if phrase == "black and white" else phrase.split(" and "))
        ]
        known = dict.fromkeys(self.attributes[part] for part in parts if part in self.attributes)
        return self.objects.get(" ".join(words)), list(known)[:MAX_ATTRIBUTES]


def convert_visual_genome(
    root: Path,
    vocabulary: Path,
    out: Path,
    coco_val: Path | None = None,
    snli_ve: Paths = (),
) -> dict[str, int]:
    """Writes the files that UniT's configs read, and returns counts of what was kept and not.

    Args:
        root: Holds ``attributes.json`` and the images. ``coco_val`` and ``snli_ve`` also need
            ``image_data.json``, and with the first ``question_answers.json`` is converted too.
        vocabulary: The folder of the two lists of names.
        coco_val: COCO's validation file. Its images are ours too; without it, every 20th is.
        snli_ve: Files whose Flickr images are not to be trained on.
    """
    names, paths, counts = Vocabulary(vocabulary), images_by_stem(root), Counter[str]()
    listed = root / "image_data.json"
    facts = _image_facts(listed) if coco_val or snli_ve else {}
    held_out, flickr = coco_image_ids(coco_val) if coco_val else None, _flickr_ids(snli_ve)
    splits: dict[str, dict[str, list]] = {
        split: {"images": [], "annotations": [], "categories": names.categories}
        for split in ("train", "val")
    }
    with reading_json(root / "attributes.json", "Visual Genome's attributes.json") as content:
        for index, record in enumerate(content):
            number = int(record["image_id"])
            known = facts.get(number, {})
            split = "train"
            if index % _VALIDATION_STEP == 0 if held_out is None else known.get("coco") in held_out:
                split = "val"
            if str(number) not in paths:
                counts["images without a file"] += 1
            elif not (size := _size(paths[str(number)])):
                counts["damaged images"] += 1
            elif split == "train" and known.get("flickr") in flickr:
                counts["images that SNLI-VE tests on"] += 1
            else:
                path = paths[str(number)]
                image = {"id": number, "file_name": path.name, "width": size[0], "height": size[1]}
                splits[split]["images"].append(image)
                counts[f"{split} images"] += 1
                for one in record["attributes"]:
                    box = _box(one, size, names)
                    counts["boxes" if box else "boxes of another class or no area"] += 1
                    if box:
                        box |= {"id": counts["boxes"], "image_id": number}
                        splits[split]["annotations"].append(box)
    # Only a split that is safe beside COCO gets the names that the published configs read.
    suffix = "_split_by_coco_2017" if coco_val else ""
    files: dict[str, dict] = {f"instances_{name}{suffix}": splits[name] for name in splits}
    if coco_val and (root / "question_answers.json").exists():
        usable = {
            number: known["coco"]
            for number, known in facts.items()
            if known["coco"] and known["coco"] not in (held_out or ())
            if known["flickr"] not in flickr
        }
        files |= _questions(root / "question_answers.json", usable)
        counts["questions"] = len(files["vqa_questions"]["questions"])
    for name, content in files.items():
        with replacing(out / f"{name}.json") as partial:
            partial.write_text(json.dumps(content))
    return dict(counts)


def _size(path: Path) -> tuple[int, int] | None:
    try:
        return inspect_image(path)[:2]
    except UserError:
        return None


def _image_facts(path: Path) -> dict[int, dict]:
    with reading_json(path, "Visual Genome's image_data.json") as content:
        return {
            int(one.get("image_id", one.get("id"))): {
                "coco": int(one.get("coco_id") or 0),
                "flickr": str(one.get("flickr_id")),
            }
            for one in content
        }


def _flickr_ids(files: Paths) -> Collection[str]:
    return {
        Path(value).stem
        for file in as_paths(files)
        for _, row in read_table(file)
        for column, value in row.items()
        if re.fullmatch("flic?kr30k_?id", column)
    }


def _box(one: dict, size: tuple[int, ...], names: Vocabulary) -> dict | None:
    category, attributes = names.ids((one["names"] or [""])[0], one.get("attributes") or [])
    x, y = max(one["x"], 0), max(one["y"], 0)
    width, height = min(one["x"] + one["w"], size[0]) - x, min(one["y"] + one["h"], size[1]) - y
    if category is None or width <= 0 or height <= 0:
        return None
    return {
        "category_id": category,
        "bbox": [x, y, width, height],
        "area": width * height,
        "iscrowd": 0,
        "attribute_ids_max16": attributes + [-1] * (MAX_ATTRIBUTES - len(attributes)),
    }


def _questions(path: Path, coco_ids: dict[int, int]) -> dict[str, dict]:
    questions, annotations = [], []
    with reading_json(path, "Visual Genome's question_answers.json") as content:
        for record in content:
            image = coco_ids.get(record.get("image_id", record.get("id")))
            for one in record["qas"] if image else ():
                ids = {"question_id": one["qa_id"], "image_id": image}
                # Unlike VQA's, these answers are written as sentences: "Two."
                answer = official_form(one["answer"])
                questions.append({**ids, "question": one["question"]})
                annotations.append({**ids, "answers": [{"answer": answer}]})
    return {
        "vqa_questions": {"questions": questions},
        "vqa_annotations": {"annotations": annotations},
    }
