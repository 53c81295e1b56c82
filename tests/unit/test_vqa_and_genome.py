import contextlib
import itertools
import json
import random
import shutil
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS

from garbling import damaged, garbled
from mmunified.errors import UserError
from mmunified.unit import published_tasks
from mmunified.unit.data import VisualGenomeDataset, VQADataset
from mmunified.unit.data.visual_genome_files import Vocabulary, convert_visual_genome
from mmunified.unit.data.vqa import read_annotations
from mmunified.unit.data.vqa_answers import (
    make_vocabulary,
    official_accuracy,
    official_form,
    soft_scores,
)
from unit_parts import write_json

LOADING = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
PACKING = dict(type="PackDetInputs")


def rows_of(dataset):
    return [dataset.get_data_info(index) for index in range(len(dataset))]


@pytest.mark.parametrize(
    "answer, form",
    [
        ("The Two dogs.", "2 dogs"),
        ("none", "0"),
        ("1,000", "1000"),
        ("1,000 t-shirts", "1000 tshirts"),
        ("t-shirt", "t shirt"),
        ("red, white,blue", "red whiteblue"),
        ("2.5 ft.", "2.5 ft"),
        ("dont couldnt've", "don't couldn't've"),
        ("somebody'd", "somebodyd"),
        ("10:30", "10:30"),
    ],
)
def test_official_spelling(answer, form):
    assert official_form(answer) == form


@pytest.mark.parametrize("count", range(11))
def test_scores_leave_each_person_out_in_turn(count):
    answers = ["cat"] * count + ["dog"] * (10 - count)
    expected = fmean(min(1, nine.count("cat") / 3) for nine in itertools.combinations(answers, 9))
    assert official_accuracy("cat", answers) == pytest.approx(expected)
    assert soft_scores(answers, ["cat"]).get("cat", 0) == pytest.approx(expected)


def test_unanimous_answers_are_compared_as_they_are():
    assert official_accuracy("two", ["2"] * 10) == 0
    assert official_accuracy("two", ["2"] * 9 + ["3"]) == 1
    assert soft_scores(["Man's, hat?"], ["man 's hat"]) == {"man 's hat": 1}
    assert soft_scores(["T-shirt"], make_vocabulary(["T-shirt"], 1)) == {"t shirt": 1}
    assert make_vocabulary(["Two", "2", "the", "a", "cat", "b", "b"], 2) == ["<unk>", "2", "b"]


def test_no_task_trains_on_anothers_validation_images(root):
    def numbers(task, stage):
        rows = rows_of(DATASETS.build(published_tasks(root)[task].data[stage]))
        return sorted(int(row["img_path"][-6:-4]) for row in rows)

    assert (numbers("coco", 0), numbers("coco", 1)) == ([1, 2, 3, 4, 5, 6], [7, 8])
    assert (numbers("vg", 0), numbers("vg", 1)) == ([1, 2], [7])
    # Two questions each, and Visual Genome's one on images 1 and 2 but not on 7.
    assert (numbers("vqa", 0), numbers("vqa", 1)) == ([1, 1, 1, 2, 2, 2, 3, 3, 4, 4], [7, 7, 8, 8])


def test_vqa_targets(root):
    dataset = DATASETS.build(
        {**published_tasks(root)["vqa"].data[0], "pipeline": [*LOADING, PACKING]}
    )
    first, last = (dataset[index]["data_samples"].gt_scores.tolist() for index in (0, -1))
    assert first == pytest.approx([0, 1, 0, 0.6]) and last == [0, 0, 1, 0]


def test_vqa_mistakes(root):
    settings = published_tasks(root)["vqa"].data[1]
    for change, message in [
        ({"images": root / "coco/train2017"}, "asks about image 7, not found"),
        ({"annotations": root / "vqa/v2_mscoco_train2014_annotations.json"}, "does not answer"),
        (
            {"questions": settings["annotations"]},
            "not a file of VQA questions: it lacks 'questions'",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            DATASETS.build({**settings, **change})


def test_real_vqa(shared, tmp_path):
    folder = shared / "data/vqa"
    truths = read_annotations(folder / "text-only/v2_mscoco_train2014_annotations.json").values()
    answers = make_vocabulary(one["best"] for one in truths)
    assert {"yes", "no", "2", "white"} < set(answers)
    assert fmean(official_accuracy(one["best"], one["answers"]) for one in truths) > 0.9
    (tmp_path / "answers.txt").write_text("\ufeff" + "\r\n".join(answers[1:]), "utf-8")
    dataset = VQADataset(
        folder / "v2_OpenEnded_mscoco_minival_questions.json",
        folder / "train2014",
        tmp_path / "answers.txt",
        folder / "v2_mscoco_minival_annotations.json",
        test_mode=True,
    )
    assert (len(dataset), len(dataset.groups())) == (29, 21)
    assert dataset.metainfo["classes"] == tuple(answers)


def test_names_are_cleaned(root):
    ids = Vocabulary(root / "visual_genome/1600-400-20").ids
    assert ids(" Large  Square.", ["Grey and RED.", "red", "odd"]) == (2, [2, 1, 3])
    assert ids("circle", ["black and white"]) == (1, [4])
    assert ids("red tree", [])[0] is None


def test_real_visual_genome(shared, tmp_path):
    folder = shared / "data/visual-genome"
    counts = convert_visual_genome(folder, folder / "1600-400-20", tmp_path)
    assert (counts["train images"], counts["val images"], counts["images without a file"]) == (
        1,
        1,
        1,
    )
    dataset = VisualGenomeDataset(
        str(tmp_path / "instances_val.json"),
        folder,
        folder / "1600-400-20/attributes_vocab.txt",
        pipeline=[*LOADING, PACKING],
    )
    meta, clock = dataset.metainfo, dataset[0]["data_samples"].gt_instances[0]
    assert (len(meta["classes"]), len(meta["attributes"])) == (1600, 400)
    assert meta["classes"][clock.labels] == "clock"
    assert [meta["attributes"][n] for n in clock.attributes[0] if n >= 0] == ["green", "tall"]
    assert clock.bboxes.tensor.tolist() == [[421, 91, 500, 430]]


def test_images_that_snli_ve_tests_on_are_left_out(root, tmp_path):
    folder = shutil.copytree(root / "visual_genome", tmp_path / "vg")
    facts = json.loads((folder / "image_data.json").read_text())
    facts[0]["flickr_id"] = 55
    write_json(folder / "image_data.json", facts)
    tested = write_json(tmp_path / "dev.jsonl", {"Flikr30kID": "55.jpg"})
    coco = root / "coco/annotations/instances_val2017.json"
    counts = convert_visual_genome(folder, folder / "1600-400-20", folder, coco, [tested])
    assert (counts["train images"], counts["questions"]) == (1, 1)


def test_attributes_stay_with_their_boxes_through_crops(root, tmp_path):
    boxes = [
        dict(
            image_id=1, category_id=n % 3 + 1, bbox=[16 * n, 0, 16, 64], attribute_ids_max16=[n + 1]
        )
        for n in range(4)
    ]
    content = json.loads((root / "visual_genome/instances_val_split_by_coco_2017.json").read_text())
    content |= {"images": [{"id": 1, "file_name": "101.jpg"}], "annotations": boxes}
    crop = dict(type="RandomCrop", crop_size=(20, 20), bbox_clip_border=False)
    packing = dict(type="PackDetInputs", meta_keys=["homography_matrix"])
    settings = {"ann_file": str(write_json(tmp_path / "a.json", content))}
    settings |= {"pipeline": [*LOADING, crop, packing]}
    dataset, seen = DATASETS.build({**published_tasks(root)["vg"].data[0], **settings}), set()
    np.random.seed(0)
    for _ in range(20):
        sample = dataset[0]["data_samples"]
        truth = sample.gt_instances
        numbers = ((truth.bboxes.tensor[:, 0] - sample.homography_matrix[0, 2]) / 16).long()
        assert truth.attributes[:, 0].equal(numbers) and truth.labels.equal(numbers % 3)
        assert len(truth) < 4 and torch.all(truth.attributes[:, 1:] == -1)
        seen.update(numbers.tolist())
    assert seen == {0, 1, 2, 3}


def test_visual_genome_boxes_are_checked_against_their_images(root, tmp_path):
    content = json.loads((root / "visual_genome/instances_val_split_by_coco_2017.json").read_text())
    content["images"] = [
        dict(id=1, file_name="VG_100K\\101.jpg"),
        dict(id=2, file_name="102.jpg", width=128, height=128),
    ]
    boxes = [("1", [-8, 50, 20, 20]), (1, [70, 0, 9, 9]), (2, [0, 0, 9, 9])]
    content["annotations"] = [dict(image_id=n, category_id="2", bbox=box) for n, box in boxes]
    settings = published_tasks(root)["vg"].data[1] | dict(test_mode=True)
    settings["ann_file"] = str(write_json(tmp_path / "a.json", content))
    (row,) = rows_of(DATASETS.build(settings))
    assert [(one["bbox"], one["bbox_label"]) for one in row["instances"]] == [([0, 50, 12, 64], 1)]
    content["images"][1]["id"] = "1"
    write_json(tmp_path / "a.json", content)
    with pytest.raises(UserError, match="a.json.*two images have the id 1"):
        DATASETS.build(settings)


@pytest.mark.parametrize("task", ["vqa", "vg", "snli_ve"])
def test_a_damaged_image_is_named_before_training(task, root, tmp_path):
    settings = published_tasks(shutil.copytree(root, tmp_path / "data"))[task].data[0]
    path = Path(DATASETS.build(settings).get_data_info(0)["img_path"])
    content = path.read_bytes()
    path.write_bytes(content[:-400] + content[-100:])
    with pytest.raises(UserError, match=f"json.*{path.name} is damaged"):
        DATASETS.build(settings)


def test_garbled_lists_of_names_are_read_or_refused(root, tmp_path):
    root, rng, outcomes = shutil.copytree(root, tmp_path / "data"), random.Random(0), set()
    folder = root / "visual_genome"
    vqa = published_tasks(root)["vqa"].data[1] | {"serialize_data": False}
    for path in rng.choices([root / "vqa/answers_vqa.txt", *folder.glob("*/*_vocab.txt")], k=60):
        clean = path.read_bytes()
        path.write_bytes(garbled(clean, rng))
        with contextlib.suppress(UserError):
            convert_visual_genome(folder, folder / "1600-400-20", tmp_path)
            outcomes.add(DATASETS.build(vqa).metainfo["classes"][0])
        path.write_bytes(clean)
    assert outcomes == {"<unk>"}


def test_damaged_files_are_read_or_refused(root, tmp_path):
    root, rng, successes = shutil.copytree(root, tmp_path / "data"), random.Random(0), 0
    folder, tasks = root / "visual_genome", published_tasks(root)

    coco = root / "coco/annotations/instances_val2017.json"

    def convert():
        convert_visual_genome(folder, folder / "1600-400-20", tmp_path, coco)

    def loader(task):
        return lambda: DATASETS.build({**tasks[task].data[1], "serialize_data": False})

    readers = {
        **dict.fromkeys(folder.glob("[aq]*.json"), convert),
        folder / "image_data.json": convert,
        **dict.fromkeys(folder.glob("*_val_*.json"), loader("vg")),
        **dict.fromkeys(root.glob("vqa/*val*.json"), loader("vqa")),
    }
    for path, read in sorted(readers.items()):
        clean = path.read_text()
        for _ in range(25):
            write_json(path, damaged(json.loads(clean), rng))
            with contextlib.suppress(UserError):
                read()
                successes += 1
        path.write_text(clean)
    assert 0 < successes < 25 * len(readers)
