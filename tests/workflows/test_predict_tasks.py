"""UniT's tasks, from the command line and Python."""

import json
from pathlib import Path

import pytest
import torch

import mmunified
from commands import mmunified as command
from commands import refusal, result
from exports import several_tasks
from mmunified.data.synthetic import generated_picture
from mmunified.deploy.stored import StoredModel
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.workflows.drawing import write_image
from unit_parts import ANSWERS

QUESTION = "What colour is the shape?"


@pytest.fixture(scope="module")
def unit(tmp_path_factory):
    return several_tasks(tmp_path_factory.mktemp("unit") / "m.pth")


@pytest.fixture
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("photo.png", generated_picture(0)[:64, :96])
    return "photo.png"


def scores(answered):
    return {one["label"]: one["score"] for one in answered["labels"]}


@torch.no_grad()
def test_a_question_gets_the_models_own_answer(unit, photo):
    status, out, _ = command(
        "predict", unit, photo, "--task", "vqa", "--text", QUESTION, "--score", 0
    )
    (entry,) = json.loads(Path("predict-output/predictions.json").read_text())
    model = StoredModel.read(unit).build()
    rgb = torch.from_numpy(generated_picture(0)[:64, :96]).flip(2).permute(2, 0, 1)[None]
    pixels = (rgb - model.data_preprocessor.mean) / model.data_preprocessor.std
    wanted = model.outputs("vqa", pixels, model.tokenise("vqa", [QUESTION]))
    assert entry["answer"] == ANSWERS[wanted["labels"]]
    assert [scores(entry)[name] for name in ANSWERS] == pytest.approx(wanted["scores"][0], abs=1e-4)
    assert status == 0 and out.startswith(f"photo.png: {entry['answer']} (0.")


def test_texts_need_no_image(unit, photo):
    done = result("predict", unit, "--task", "same", "--text", "red", "a circle")
    (entry,) = json.loads(Path(done["predictions"]).read_text())
    assert (entry["file"], entry["text"]) == (None, ["red", "a circle"])
    wanted = mmunified.load(unit, task="same")(text=("red", "a circle"))
    assert (entry["answer"], scores(entry)) == (wanted["answer"], pytest.approx(scores(wanted)))


def test_images_and_texts_pair_up(unit):
    predictor, texts = mmunified.load(unit), [QUESTION, "is there a circle"]
    images = [generated_picture(seed)[:64, :96] for seed in range(2)]
    alone = [[scores(predictor(image, 0, text=text)) for text in texts] for image in images]
    assert alone[0][0] != alone[0][1] != alone[1][1]
    for given, asked, wanted in (
        (images[0], texts, alone[0]),
        (images, texts[1], [row[1] for row in alone]),
        (images, texts, [alone[0][0], alone[1][1]]),
    ):
        found = [scores(one) for one in predictor(given, 0, text=asked)]
        assert found == [pytest.approx(one, abs=1e-5) for one in wanted]
    for given, asked in ((images, texts * 2), (images * 2, texts)):
        with pytest.raises(UserError, match="one for each"):
            predictor(given, text=asked)


def test_detection_is_the_default_and_each_task_has_its_names(unit, photo):
    for options, has_attributes in (((), False), (("--task", "things"), True)):
        done = result("predict", unit, "--score", 0, photo, *options)
        (entry,) = json.loads(Path(done["predictions"]).read_text())
        assert {"attributes" in one for one in entry["detections"]} == {has_attributes}


def test_each_task_has_its_own_category_ids_and_tiles(unit, photo):
    checkpoint = read_checkpoint(unit)
    first = dict(checkpoint["meta"]["dataset_meta"], category_ids=[1, 2, 3], image_side=640)
    second = dict(category_ids=[30, 20, 10], image_side=64)
    checkpoint["meta"]["dataset_meta"] = {**first, "tasks": {"cells": first, "things": second}}
    torch.save(checkpoint, "two.pth")
    done = result("predict", "two.pth", photo, "--task", "things", "--score", 0, "--format", "coco")
    (entry,), records = (json.loads(Path(done[k]).read_text()) for k in ("predictions", "coco"))
    ids = {"triangle": 30, "square": 20, "circle": 10}
    wanted = [ids[one["label"]] for one in entry["detections"]]
    assert wanted and [one["category_id"] for one in records] == wanted
    assert mmunified.load("two.pth", task="things").suggested_tile(generated_picture(0)) == 64


@pytest.mark.parametrize(
    "words, message",
    [
        (("photo.png", "--task", "vqa"), "an image and one text"),
        (("--task", "vqa", "--text", "what"), "an image and one text"),
        (("--task", "same", "--text", "what"), "no image and two texts"),
        (("--task", "mood", "--text", "good", "film"), "no image and one text"),
        (("photo.png", "--task", "cells", "--text", "what"), "an image and no text"),
        (("--text", "good"), "give --task, one of cells"),
        (("photo.png", "--task", "vq"), "'vq' is unknown"),
        (("photo.png", "--text", "what", "--tile", 64), "Tiles are for detection"),
        ((), "Give at least one image"),
    ],
)
def test_the_wrong_input_is_named(unit, photo, words, message):
    assert message in refusal("predict", unit, *words)


def test_bench_takes_any_task(unit):
    stages = result("bench", unit, "--task", "same", "--seconds", 0)["milliseconds"]
    assert list(stages) == ["preparing", "network", "post-processing", "total"]
