import contextlib
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.evaluation import DumpProposals
from pycocotools import mask as coco

from garbling import garbled
from mmunified.data import FolderDataset
from mmunified.data.proposal_files import (
    ProposalFile,
    checked_proposals,
    proposal_file_content,
    read_proposals,
)
from mmunified.data.proposal_matching import Named, entry_names, match_proposals
from mmunified.errors import UserError

IMAGES = [Named(Path("/data/JPEGImages/000005.jpg")), Named(Path("/data/JPEGImages/000007.jpg"))]
BOXES = [np.array([[0, 10, 30, 50], [5, 6, 7, 9]], np.float32), np.zeros((0, 4), np.float32)]


def cells(items):
    array = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        array[0, index] = item
    return array


def mmdet3(folder):
    metric = DumpProposals(str(folder))
    for image, boxes in zip(IMAGES, BOXES, strict=True):
        found = dict(bboxes=torch.tensor(boxes), scores=-torch.arange(len(boxes)).float())
        metric.process({}, [dict(pred_instances=found, img_path=str(image.path))])
    metric.compute_metrics(metric.results)
    return folder / "proposals.pkl"


def mmdet2(folder):
    scored = [np.c_[boxes[::-1], np.arange(len(boxes))] for boxes in BOXES]
    (folder / "p.pkl").write_bytes(pickle.dumps(scored, protocol=5))
    return folder / "p.pkl"


def results(folder):
    records = [
        dict(image_id="5", bbox=[5, 6, 2, 3], score=0.1),
        dict(image_id=5, segmentation=[[0, 10, 30, 10, 30, 50]], score=0.9),
    ]
    (folder / "p.JSON").write_text(json.dumps(records, indent=1), "utf-8-sig", newline="\r\n")
    return folder / "p.JSON"


def whole_split(folder, named=False):
    content = dict(boxes=cells([boxes[:, [1, 0, 3, 2]] + 1 for boxes in BOXES]))
    if named:
        content = dict(boxes=content["boxes"][:, ::-1], images=cells(["000007", "000005"]))
    scipy.io.savemat(folder / "voc_2007_test.mat", content)
    return folder / "voc_2007_test.mat"


def one_per_image(folder, ending="", origin=1):
    for image, boxes in zip(IMAGES, BOXES, strict=True):
        content = dict(boxes=(boxes + origin).astype(np.uint16))
        scipy.io.savemat(folder / f"{image.path.stem}{ending}.mat", content)
    return folder


def ours(folder, suffix):
    names = entry_names([image.path for image in IMAGES])
    entries = dict(zip(names, map(checked_proposals, BOXES), strict=True))
    (folder / f"p{suffix}").write_bytes(proposal_file_content(suffix, entries))
    return folder / f"p{suffix}"


WRITERS = [
    *(mmdet3, mmdet2, results, whole_split, one_per_image),
    lambda folder: whole_split(folder, named=True),
    lambda folder: one_per_image(folder, "_boxes", origin=0),
    lambda folder: ours(folder, ".pkl"),
    lambda folder: ours(folder, ".json"),
]


@pytest.mark.legacy
@pytest.mark.parametrize("write", WRITERS)
def test_every_format_gives_the_same_boxes(write, tmp_path):
    found = match_proposals(read_proposals(write(tmp_path)), IMAGES)
    assert [one["bboxes"].tolist() for one in found] == [boxes.tolist() for boxes in BOXES]


def test_masks_follow_their_boxes(tmp_path):
    bitmap = np.zeros((20, 30), np.uint8, order="F")
    bitmap[2:5, 7:17] = 1
    mask = {"size": [20, 30], "counts": coco.encode(bitmap)["counts"].decode()}
    polygon = [[0, 0, 4, 0, 4, 4]]
    records = [
        dict(image_id=5, segmentation=one, score=score) for score, one in enumerate([polygon, mask])
    ]
    (tmp_path / "p.json").write_text(json.dumps(records))
    first, second = match_proposals(read_proposals(tmp_path / "p.json"), IMAGES)
    assert first["bboxes"].tolist() == [[7, 2, 17, 5], [0, 0, 4, 4]]
    assert (first["masks"], second["masks"]) == ([mask, polygon], [])


def file_of(*names):
    return ProposalFile(
        Path("p"), {n: checked_proposals([[i, i, 9, 9]]) for i, n in enumerate(names)}
    )


def test_images_of_one_name_in_different_folders():
    paths = [Path(f"/d/{split}/images/a.jpg") for split in ("train", "valid")]
    moved = [Named(Path("/elsewhere", *path.parts[2:])) for path in paths]
    found = match_proposals(file_of(*entry_names(paths)), moved[::-1])
    assert [one["bboxes"][0, 0] for one in found] == [1, 0]
    assert match_proposals(file_of("C:\\d\\Images\\A.JPG"), moved[:1])
    for names, others, message in (
        (["images/a.jpg"], moved[1:], "fits .* and another"),
        (["other/a.jpg"], [], "nothing for 1 of 1"),
        (["x/images/a.jpg", "y/images/a.jpg"], [], "has both"),
    ):
        with pytest.raises(UserError, match=message):
            match_proposals(file_of(*names), moved[:1], others)


def test_ids_that_splits_share_need_a_file_for_each(shapes, tmp_path):
    for split, left in (("val", 1), ("test", 2), ("all", 3)):
        records = [dict(image_id=image, bbox=[left, 0, 5, 5]) for image in range(1, 17)]
        (tmp_path / f"{split}.json").write_text(json.dumps(records))
    dataset = FolderDataset(str(shapes), "test", proposal_file=f"{tmp_path}/{{split}}.json")
    assert dataset.get_data_info(3)["proposals"]["bboxes"].tolist() == [[2, 0, 7, 5]]
    with pytest.raises(UserError, match="{split}"):
        FolderDataset(str(shapes), "test", proposal_file=f"{tmp_path}/all.json")


@pytest.mark.parametrize("with_train_and_val", [True, False])
def test_a_file_in_order_follows_trainval_txt(with_train_and_val, shapes, tmp_path):
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (tmp_path / folder).mkdir(parents=True)
    names = [f"{number:04}" for number in (3, 1, 6, 2, 5, 4)]
    box = "<xmin>5</xmin><ymin>5</ymin><xmax>30</xmax><ymax>30</ymax>"
    label = f"<annotation><object><name>a</name><bndbox>{box}</bndbox></object></annotation>"
    for name in names:
        shutil.copy(shapes / f"train/{name}.jpg", tmp_path / "JPEGImages")
        (tmp_path / f"Annotations/{name}.xml").write_text(label)
    parts = dict(train=names[1::2], val=names[::2]) if with_train_and_val else {}
    for split, members in dict(trainval=names, **parts).items():
        (tmp_path / f"ImageSets/Main/{split}.txt").write_text("\n".join(members))
    boxes = [np.array([[1, 1, int(name) + 1, 9]]) for name in names]
    scipy.io.savemat(tmp_path / "trainval.mat", dict(boxes=cells(boxes)))
    dataset = FolderDataset(str(tmp_path), "trainval", proposal_file=f"{tmp_path}/{{split}}.mat")
    infos = map(dataset.get_data_info, range(6))
    found = {Path(info["img_path"]).stem: info["proposals"]["bboxes"][0, 3] for info in infos}
    assert found == {name: int(name) for name in names}


@pytest.mark.parametrize(
    "mask", ["x", [1, 2, 3, 4, 5, 6], [["a"] * 6], dict(size=[4, 4]), dict(size=[4, 4], counts=[5])]
)
def test_a_bad_mask_is_refused_when_it_is_read(mask, tmp_path):
    record = dict(image_id=5, bbox=[0, 0, 2, 2], segmentation=mask)
    (tmp_path / "p.json").write_text(json.dumps([record]))
    with pytest.raises(UserError, match="p.json.*polygons or run lengths"):
        read_proposals(tmp_path / "p.json")


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "p.pkl").write_bytes(pickle.dumps({"a.jpg": Trap()}))
    with pytest.raises(UserError, match="could run code"):
        read_proposals(tmp_path / "p.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("p.json", '[{"image_id": 1, "bbox": [5, 5, -2, 1]}]', "is not x1, y1, x2, y2"),
        ("p.json", '[{"bbox": [5, 5, 2, 1]}]', "'image_id' is missing"),
        ("p.mat", "text", "Cannot read"),
        ("p.t7", "", "not a proposal file"),
        ("p.pkl", "", "truncated or damaged"),
    ],
)
def test_bad_files_name_the_cause(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_proposals(tmp_path / name)


KEYS = st.sampled_from(
    [
        "image_id",
        "bbox",
        "score",
        "segmentation",
        "size",
        "counts",
        "images",
        "annotations",
        "id",
        "file_name",
        "bboxes",
    ]
)
VALUES = st.recursive(
    st.none() | st.integers(-5, 50) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(KEYS, inner, max_size=4),
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    VALUES | st.lists(st.fixed_dictionaries({"image_id": VALUES, "bbox": VALUES})), st.booleans()
)
def test_any_content_is_read_or_refused(tmp_path_factory, content, as_json):
    path = tmp_path_factory.getbasetemp() / ("fuzz.json" if as_json else "fuzz.pkl")
    path.write_bytes(json.dumps(content).encode() if as_json else pickle.dumps(content))
    with contextlib.suppress(UserError):
        for found in match_proposals(read_proposals(path), IMAGES):
            assert np.isfinite(found["bboxes"]).all() and found["bboxes"].shape[1] == 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", [mmdet3, mmdet2, results, WRITERS[-2], WRITERS[-1]])
def test_a_garbled_file_is_read_or_refused(write, tmp_path):
    path, rng, refused = write(tmp_path), random.Random(0), 0
    content = path.read_bytes()
    for _ in range(150):
        path.write_bytes(garbled(content, rng))
        try:
            found = match_proposals(read_proposals(path), IMAGES)
        except UserError:
            refused += 1
        else:
            assert all(np.isfinite(one["bboxes"]).all() for one in found) and len(found) == 2
    assert 0 < refused < 150
