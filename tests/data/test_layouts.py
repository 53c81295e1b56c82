"""The same scenes, saved as each tool saves them, read the same."""

import json
import math
import random

import pytest

from data.layouts import (
    HEIGHT,
    SCENES,
    TRAIN,
    VAL,
    WIDTH,
    coco,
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
from garbling import damaged, garbled
from mmunified.data import read_data
from mmunified.errors import UserError


def coco_official(root):
    for split, scene in SCENES.items():
        images(root / f"{split}2017", scene)
        coco(root / f"annotations/instances_{split}2017.json", scene)
        coco(root / f"annotations/person_keypoints_{split}2017.json", scene)
        write(root / f"annotations/captions_{split}2017.json", "not even read")


def coco_roboflow(root):
    def add_parent(document):
        for category in document["categories"]:
            category["supercategory"] = "pets"
        document["categories"].insert(0, dict(id=0, name="pets", supercategory="none"))

    for split, scene in ("train", TRAIN), ("valid", VAL):
        images(root / split, scene)
        coco(root / split / "_annotations.coco.json", scene, edit=add_parent)


def coco_cvat(root):
    for split, scene in ("Train", TRAIN), ("Validation", VAL):
        images(root / "images" / split, scene)
        coco(root / f"annotations/instances_{split}.json", scene)


def coco_label_studio(root):
    for split, prefix in ("train", "images\\"), ("val", "..\\..\\media\\upload\\4\\"):
        images(root / split / "images", SCENES[split])
        coco(root / split / "result.json", SCENES[split], {"dog": 0, "cat": 1}, prefix)


def coco_renumbered(root):
    images(root / "photos", TRAIN | VAL)
    coco(root / "train.json", TRAIN, {"cat": "17", "dog": "3"})
    coco(root / "val.json", VAL, {"cat": 0})


def voc_devkit(root):
    root = root / "VOCdevkit/VOC2007"
    images(root / "JPEGImages", TRAIN | VAL)
    image(root / "SegmentationClass/a.png")
    voc(root / "Annotations", TRAIN | VAL)
    write(root / "ImageSets/Main/train.txt", "\ufeffa\r\n\r\nb\r\nc\r\n")
    write(root / "ImageSets/Main/val.txt", '"d"\n')
    write(root / "ImageSets/Main/trainval.txt", "a\nb\nc\nd\n")
    write(root / "ImageSets/Main/train_val.txt", "a -1\nd 1\n")
    write(root / "ImageSets/Segmentation/val.txt", "a\n")


def voc_roboflow(root):
    voc_folder(root / "train", TRAIN)
    voc_folder(root / "valid", VAL)
    write(root / "__MACOSX/train/a.xml", b"\0\5")
    write(root / "train/._a.xml", b"\0\5")


def voc_own_folder_names(root):
    for split, scene in SCENES.items():
        images(root / "photos" / split, scene)
        voc(root / "boxes", scene)


def yolo_images_first(root):
    for split, scene in SCENES.items():
        images(root / "images" / split, scene)
        yolo(root / "labels" / split, scene)
    settings = "path: C:\\old\\pets\ntrain: images\\train\nval: [images/val]\ntest:\n"
    write(root / "pets.yaml", settings + "names:\n  1: cat\n  0: dog\n")


def yolo_roboflow(root):
    for split, scene in ("train", TRAIN), ("valid", VAL):
        images(root / split / "images", scene)
        yolo(root / split / "labels", scene)
    settings = "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['dog', 'cat']\n"
    write(root / "data.yaml", settings)
    write(root / "README.roboflow.txt", "Exported.")


def yolo_darknet(root):
    for split, scene in ("train", TRAIN), ("valid", VAL):
        images(root / "obj", scene)
        yolo(root / "obj", scene)
        write(root / f"{split}.txt", "".join(f"data/obj/{name}.jpg\r\n" for name in scene))
    write(root / "obj.names", "\ufeffdog\r\ncat\r\n\r\n")


def yolo_labelimg(root):
    yolo_folder(root / "train", TRAIN, ["dog", "cat"])
    yolo_folder(root / "val", VAL, ["cat", "dog"])


LAYOUTS = [
    *(coco_official, coco_roboflow, coco_cvat, coco_label_studio, coco_renumbered),
    *(voc_devkit, voc_roboflow, voc_own_folder_names),
    *(yolo_images_first, yolo_roboflow, yolo_darknet, yolo_labelimg),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tmp_path, layout):
    root = tmp_path / "my données [1]"
    layout(root)
    before = sorted(root.rglob("*"))
    data = read_data(root)
    assert scenes_of(data) == SCENES
    assert data.classes == (("cat", "dog") if data.format == "VOC" else ("dog", "cat"))
    assert data.summary()["findings"] == []
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize(
    "layout, source, splits",
    [
        (coco_official, "annotations/instances_val2017.json", ["val"]),
        (coco_official, "annotations", ["train", "val"]),
        (coco_roboflow, "valid", ["val"]),
        (voc_devkit, "VOCdevkit/VOC2007/Annotations", ["train", "val"]),
        (yolo_roboflow, "data.yaml", ["train", "val"]),
        (yolo_roboflow, "valid", ["val"]),
        (yolo_images_first, "labels", ["train", "val"]),
    ],
)
def test_part_of_a_data_set(tmp_path, layout, source, splits):
    layout(tmp_path)
    assert scenes_of(read_data(tmp_path / source)) == {split: SCENES[split] for split in splits}


def test_settings_file_away_from_its_data(tmp_path):
    yolo_images_first(tmp_path / "sets/pets")
    settings = "path: ../sets/pets\ntrain: images/train\nval: images/val\nnames: [dog, cat]"
    assert scenes_of(read_data(write(tmp_path / "project/x.yaml", settings))) == SCENES


def test_stray_labels_of_another_kind_do_not_hide_the_rest(tmp_path):
    yolo_roboflow(tmp_path)
    voc(tmp_path / "train/images", {"a": VAL["d"]})
    write(tmp_path / "train/annotations/a.txt", "684,8,273,116,0,0,0,0")
    data = read_data(tmp_path)
    assert scenes_of(data) == SCENES and found(data, "not read") == 2


def test_namesakes_stay_in_their_split(tmp_path):
    val = {"a": VAL["d"], "b": VAL["d"]}
    for split, scene in ("train", TRAIN), ("val", val):
        images(tmp_path / "images" / split, scene)
        coco(tmp_path / f"annotations/{split}.json", scene)
    (tmp_path / "images/val/b.jpg").unlink()
    data = read_data(tmp_path)
    assert [sample.path for sample in data.splits["val"]] == [tmp_path / "images/val/a.jpg"]
    assert found(data, "not found") == 1


def test_namesakes_that_nothing_tells_apart_are_refused(tmp_path):
    images(tmp_path / "day", TRAIN)
    images(tmp_path / "night", TRAIN)
    coco(tmp_path / "labels.json", TRAIN)
    with pytest.raises(UserError, match="in both .*day and .*night"):
        read_data(tmp_path)


def test_one_listed_path_in_another_style(tmp_path):
    for name in " b.jpg ", "..\\old\\b.jpg":
        coco_folder(
            tmp_path, TRAIN, edit=lambda d, name=name: d["images"][1].update(file_name=name)
        )
        assert scene_of(read_data(tmp_path)) == TRAIN


def test_case_and_accents_in_file_names(tmp_path):
    coco_folder(tmp_path, TRAIN | {"caf\u00e9": VAL["d"]})
    (tmp_path / "caf\u00e9.jpg").rename(tmp_path / "Cafe\u0301.JPG")
    assert scene_of(read_data(tmp_path))["Cafe\u0301"] == VAL["d"]


@pytest.mark.parametrize("seed", range(5))
def test_three_formats_agree(tmp_path, seed):
    rng = random.Random(seed)
    names = ["no", "R&D", "caf\u00e9", "007", "stop sign"]

    def box():
        xs, ys = sorted(rng.sample(range(WIDTH), 2)), sorted(rng.sample(range(HEIGHT), 2))
        return rng.choice(names), xs[0], ys[0], xs[1], ys[1]

    scene = {f"{n} x": [box() for _ in range(rng.randrange(4))] for n in rng.sample(range(99), 15)}
    ids = dict(zip(names, rng.sample(range(50), 5), strict=True))
    coco_folder(tmp_path / "coco", scene, ids=ids)
    voc_folder(tmp_path / "voc", scene)
    yolo_folder(tmp_path / "yolo", scene, rng.sample(names, 5))
    readings = [read_data(tmp_path / name, names, seed) for name in ("coco", "voc", "yolo")]
    assert all(scene_of(data) == scene for data in readings)
    assert scenes_of(readings[0]) == scenes_of(readings[1]) == scenes_of(readings[2])


def is_read(source):
    """Whether it is read, and then it must be sound, or else refused."""
    try:
        data = read_data(source)
    except UserError:
        return False
    assert data.report()
    for sample in data.everything:
        for one in sample.instance_dicts():
            x1, y1, x2, y2 = one["bbox"]
            assert 0 <= x1 < x2 <= sample.width and 0 <= y1 < y2 <= sample.height
            assert one["bbox_label"] < len(data.classes) and 0 <= one["area"] < math.inf
    return True


@pytest.mark.parametrize(
    "layout",
    [coco_roboflow, voc_devkit, yolo_images_first, yolo_roboflow, yolo_darknet, yolo_labelimg],
)
def test_garbled_files_are_read_or_refused(tmp_path, layout):
    layout(tmp_path)
    rng, outcomes = random.Random(0), set()
    paths = sorted(path for path in tmp_path.rglob("*.*") if path.suffix not in (".jpg", ".png"))
    for path in rng.choices(paths, k=150):
        original = path.read_bytes()
        path.write_bytes(garbled(original, rng))
        outcomes.add(is_read(tmp_path))
        path.write_bytes(original)
    assert outcomes == {True, False}


@pytest.mark.parametrize("scale", [1, 2], ids=["as labelled", "resized since"])
def test_coco_with_any_value_anywhere_is_read_or_refused(tmp_path, scale):
    def edit(document):
        for listed in document["images"]:
            listed.update(width=scale * WIDTH, height=scale * HEIGHT)
        for one in document["annotations"]:
            one.update(bbox=[scale * side for side in one["bbox"]], area=9, iscrowd=0)
            one.update(segmentation=[[1, 1, 9, 1, 9, 9]])

    path, rng, outcomes = coco_folder(tmp_path, TRAIN, edit=edit), random.Random(0), set()
    clean = path.read_text()
    for _ in range(400):
        write(path, json.dumps(damaged(json.loads(clean), rng)))
        outcomes.add(is_read(path))
    assert outcomes == {True, False}
