"""Classes, boxes, splits and mistakes."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from data.layouts import (
    HEIGHT,
    NAMES,
    TRAIN,
    VAL,
    WIDTH,
    coco_document,
    coco_folder,
    found,
    image,
    images,
    scene_of,
    scenes_of,
    voc,
    voc_folder,
    write,
    yolo,
    yolo_folder,
)
from mmunified.data import read_data, reading
from mmunified.data.images import read_image
from mmunified.errors import UserError


def test_given_classes_map_by_name(tmp_path):
    data = read_data(coco_folder(tmp_path, TRAIN), ["bird", "CAT", "dog"])
    assert scene_of(data)["a"] == [("CAT", 10, 5, 30, 25), ("dog", 40, 10, 80, 40)]
    assert data.category_ids("train") == [3, 2, 1]


def test_other_classes_are_dropped_and_reported(tmp_path):
    data = read_data(coco_folder(tmp_path, TRAIN), ["cat"])
    assert scene_of(data) == {"a": TRAIN["a"][:1], "b": [], "c": []}
    assert found(data, "not asked for") == 2
    with pytest.raises(UserError, match="dog, cat.*horse"):
        read_data(tmp_path, ["horse"])


def test_spellings_merge_unless_they_are_meant_to_differ(tmp_path):
    names = ["Stop sign", "stop_sign", "stop_sign", "a", "A"]
    voc_folder(tmp_path / "voc", {"x": [(name, n, 0, 9, 9) for n, name in enumerate(names)]})
    assert read_data(tmp_path / "voc").classes == ("A", "a", "stop_sign")
    yolo_folder(tmp_path / "yolo", {"x": [("Up", 0, 0, 9, 9), ("up", 1, 1, 9, 9)]}, ["Up", "up"])
    assert read_data(tmp_path / "yolo").classes == ("Up", "up")


def test_numbered_classes_take_the_given_names(tmp_path):
    (yolo_folder(tmp_path, TRAIN) / "classes.txt").unlink()
    assert read_data(tmp_path).classes == ("0", "1")
    assert scene_of(read_data(tmp_path, NAMES)) == TRAIN


def test_bad_boxes(tmp_path):
    corners = [(5, 5, 5, 9), (30, 20, 10, 5), (-10, 30, 20, 50), (90, 0, 99, 9)]
    data = read_data(coco_folder(tmp_path, {"a": [("cat", *box) for box in corners]}))
    assert scene_of(data) == {"a": [("cat", 10, 5, 30, 20), ("cat", 0, 30, 20, 40)]}
    assert [found(data, words) for words in ("zero", "negative", "clipped", "outside")] == [1] * 4
    assert "labels.json: annotations[3]" in data.report()


@pytest.mark.parametrize(
    "line",
    [
        "\ufeff1 0.25 0.5 0.25 0.5\r\n\r\n",
        '"1 0.25 0.5 0.25 0.5"',
        "1.0\t.25  5e-1 0.25 0.5 # cat",
        "1 0,25 0,5 0,25 0,5",
        "1,0.25,0.5,0.25,0.5",
        "1, 0.25, 0.5, 0.25, 0.5",
        "1 0.25 0.5 0.25 0.5 17",
        "1 0.125 0.25 0.375 0.5 0.2 0.75",
    ],
)
def test_yolo_lines(tmp_path, line):
    write(yolo_folder(tmp_path, TRAIN) / "c.txt", line)
    assert scene_of(read_data(tmp_path))["c"] == [("cat", 10, 10, 30, 30)]


@pytest.mark.parametrize(
    "line, cause",
    [
        ("1 20 20 10 10", "pixels"),
        ("2 0.5 0.5 0.1 0.1", "class 2 is outside 0 to 1"),
        ("1 0.5 0.5 0.1", "expected"),
        ("1 nan 0.5 0.1 0.1", "outside"),
    ],
)
def test_yolo_mistakes_name_the_line(tmp_path, line, cause):
    write(yolo_folder(tmp_path, TRAIN) / "c.txt", f"0 0.5 0.5 0.1 0.1\n\n{line}")
    with pytest.raises(UserError, match=f"c.txt:3: .*{cause}"):
        read_data(tmp_path)


def every_bbox(bbox):
    return lambda document: [record.update(bbox=bbox) for record in document["annotations"]]


@pytest.mark.parametrize(
    "edit, cause",
    [
        (lambda d: d["images"][1].update(id=0), r"images\[1\].*id 0 is also 'a.jpg'"),
        (lambda d: d["annotations"][1].update(category_id=9), r"annotations\[1\].*category_id 9"),
        (lambda d: d["annotations"][0].pop("image_id"), "has no 'image_id'"),
        (lambda d: d.update(annotations=[]), "no usable boxes"),
        (lambda d: [i.update(file_name="gone.jpg") for i in d["images"]], "no usable images"),
        (every_bbox([0.1, 0.1, 0.5, 0.5]), "Multiply"),
        (every_bbox([50, 20, 70, 35]), r"\[x1, y1, x2, y2\]"),
        (every_bbox([1, 1, float("nan"), 9]), "finite"),
    ],
)
def test_coco_mistakes(tmp_path, edit, cause):
    with pytest.raises(UserError, match=cause):
        read_data(coco_folder(tmp_path, TRAIN, edit=edit))


def test_sources_that_are_no_data(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        read_data(tmp_path / "gone")
    images(tmp_path, TRAIN)
    with pytest.raises(UserError, match="3 images but no label"):
        read_data(tmp_path)
    write(tmp_path / "labels.json", json.dumps(coco_document(TRAIN))[:-9])
    with pytest.raises(UserError, match="labels.json is not valid.*line 1"):
        read_data(tmp_path)


def test_missing_and_truncated_images_are_dropped(tmp_path):
    coco_folder(tmp_path, TRAIN | VAL)
    (tmp_path / "b.jpg").unlink()
    write(tmp_path / "c.jpg", (tmp_path / "c.jpg").read_bytes()[:-300])
    write(tmp_path / "d.jpg", (tmp_path / "d.jpg").read_bytes() + b"a phone's trailer")
    data = read_data(tmp_path)
    assert list(scene_of(data)) == ["a", "d"]
    assert found(data, "not found") == found(data, "cannot be read") == 1


@pytest.mark.parametrize(
    "declared, box, expected",
    [
        ((160, 80), (20, 10, 120, 60), [("cat", 10, 5, 60, 30)]),
        ((40, 20), (10, 5, 60, 30), [("cat", 10, 5, 60, 30)]),
        ((0, 0), (10, 5, 60, 30), [("cat", 10, 5, 60, 30)]),
        ((160, 80), (10, 5, 60, 30), None),
    ],
)
def test_declared_size_differs(tmp_path, declared, box, expected):
    voc(voc_folder(tmp_path, TRAIN), {"c": [("cat", *box)]}, declared)
    assert scene_of(read_data(tmp_path)).get("c") == expected


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labelled_upright", [False, True])
@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_boxes_follow_exif_rotation(tmp_path, name, orientation, labelled_upright):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[8:16, 48:72] = 255
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(tmp_path / name, exif=exif)
    ys, xs = np.nonzero(read_image(tmp_path / name)[..., 0] > 128)
    upright = ("cat", xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)
    if labelled_upright:
        voc(tmp_path, {"a": [upright]}, (HEIGHT, WIDTH))
    else:
        voc(tmp_path, {"a": [("cat", 48, 8, 72, 16)]})
    assert scene_of(read_data(tmp_path)) == {"a": [upright]}


def test_held_out_split(tmp_path):
    scene = {f"{n}": [("cat", 0, 0, 9, 9)] for n in range(16)}
    scene |= {"rare": [("bird", 0, 0, 9, 9)], "d1": TRAIN["b"], "d2": TRAIN["b"]}
    scene |= {f"x_jpg.rf.{n}": scene["0"] for n in range(3)}
    voc_folder(tmp_path / "train", scene)
    voc_folder(tmp_path / "test", VAL)
    shutil.copy(tmp_path / "train/0.jpg", tmp_path / "train/1.jpg")
    choices = set()
    for seed in range(12):
        data = read_data(tmp_path, seed=seed)
        train, val, test = (set(scene) for scene in scenes_of(data).values())
        assert train | val == set(scene) and not train & val and test == {"d"}
        assert 4 <= len(val) <= 6 and "rare" in train and len(val & {"d1", "d2"}) == 1
        assert ("0" in val) == ("1" in val)
        assert sum(".rf." in name for name in val) in (0, 3)
        assert val == set(scene_of(read_data(tmp_path, ["cat"], seed), "val"))
        assert f"held out from train with seed {seed}" in data.report()
        choices.add(frozenset(val))
    assert len(choices) > 6


def test_copy_of_a_validation_image_leaves_training(tmp_path):
    voc_folder(tmp_path / "train", TRAIN)
    voc_folder(tmp_path / "val", VAL)
    shutil.copy(tmp_path / "val/d.jpg", tmp_path / "train/b.jpg")
    data = read_data(tmp_path)
    assert list(scene_of(data, "train")) == ["a", "c"] and found(data, "also in val") == 1


def test_validation_that_is_the_training_set_is_replaced(tmp_path):
    yolo_folder(tmp_path / "images", {f"{n}": TRAIN["a"] for n in range(10)})
    write(tmp_path / "data.yaml", "train: images\nval: images\nnames: [dog, cat]")
    assert [len(split) for split in read_data(tmp_path).splits.values()] == [8, 2]


def test_outputs_in_the_data_folder_are_not_data(tmp_path):
    yolo_folder(tmp_path, TRAIN)
    image(tmp_path / "runs/train/labels.jpg")
    image(tmp_path / "runs/predict/a.jpg")
    write(tmp_path / "runs/train/scalars.json", '{"loss": 1}\n{"loss": 2}\n')
    assert scene_of(read_data(tmp_path)) == TRAIN


def test_reading_is_reused_until_a_file_changes(tmp_path, tmp_path_factory, monkeypatch):
    yolo_folder(tmp_path, TRAIN)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    read_data(tmp_path)
    read_data(voc_folder(tmp_path_factory.mktemp("other"), VAL))
    with monkeypatch.context() as patch:
        patch.setattr(reading, "_annotations", None)
        assert scene_of(read_data(tmp_path, ["cat", "dog"], seed=1)) == TRAIN
    yolo_folder(tmp_path / "more", VAL)
    assert scene_of(read_data(tmp_path)) == TRAIN | VAL
    for name in "cat", "dog", "cat":
        yolo(tmp_path, {"b": [(name, 0, 0, 8, 4)]})
        assert scene_of(read_data(tmp_path))["b"] == [(name, 0, 0, 8, 4)]


def test_bccd_reads_alike_in_both_formats(shared):
    from_coco = read_data(shared / "data/bccd")
    from_voc = read_data(shared / "data/bccd/Annotations")
    assert (from_coco.format, from_voc.format) == ("COCO", "VOC")
    assert scenes_of(from_coco) == scenes_of(from_voc)
    counts = [(s["images"], s["boxes"]) for s in from_voc.summary()["splits"].values()]
    assert counts == [(205, 2804), (87, 1137), (72, 945)] and found(from_voc, "zero size") == 2
