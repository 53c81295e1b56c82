"""Each family's export against its checkpoint, through `mmunified.load`."""

import numpy as np
import pytest
import torch

import mmunified
from commands import refusal, result
from exports import assert_same_detections, several_tasks, small
from mmunified.data.synthetic import generated_picture, random_boxes
from mmunified.errors import UserError

PLAIN = dict(test_dtype="float32")
LITE = "multipath/multipath-lite_coco"
SMALL = dict(PLAIN, backbone__model_name="resnet10t", test_cfg__rpn__max_per_img=30)
REFINED = dict(flip=True, fractional_pooling=2, localisations=2)
DETECTORS = {
    "labels": ("yolor/yolor-tiny-labels_coco", {}),
    "embedding": ("yolor/yolor-tiny-embedding_coco", dict(test_cfg__pad_to=8)),
    "multipath": (LITE, SMALL),
    "refined": (LITE, dict(SMALL, test_cfg__rcnn=REFINED)),
    "roi-align": (LITE, dict(SMALL, roi_head__bbox_roi_extractor__roi_layer=dict(type="RoIAlign"))),
    "combined": ("unified/yolor-multipath-tiny_coco", dict(proposals=20)),
    "fast-rcnn": (
        "fast_rcnn/fast-rcnn-vgg16_coco",
        dict(PLAIN, roi_head__bbox_head__fc_out_channels=16, test_cfg__rpn__max_per_img=30),
    ),
}


def pictures(*shapes):
    return [generated_picture(7 + n)[::4, ::4][:h, :w].copy() for n, (h, w) in enumerate(shapes)]


def both(checkpoint, out, *options, **settings):
    result("export", checkpoint, "--out", out, *options)
    return mmunified.load(out, "cpu"), mmunified.load(checkpoint, "cpu", **settings)


@pytest.mark.parametrize(
    "kind, file",
    [*((kind, "m.onnx") for kind in DETECTORS), ("multipath", "m.xml"), ("combined", "m.xml")],
)
def test_a_detector_finds_the_same(kind, file, tmp_path):
    name, settings = DETECTORS[kind]
    export, model = both(small(tmp_path / "m.pth", name, **settings), tmp_path / file)
    images = pictures((52, 96), (96, 40), (52, 96))
    for found, wanted in zip(export(images, 0.001), model(images, 0.001), strict=True):
        assert_same_detections(found, wanted, share=0.9)
        assert found.keys() == wanted.keys()
        assert found.get("embedding") == pytest.approx(wanted.get("embedding"), abs=1e-4)
        scores = [[one["score"] for one in x.get("labels", ())] for x in (found, wanted)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert export(images[0], 1)["detections"] == []


@pytest.fixture(scope="module")
def multipath(tmp_path_factory):
    return small(tmp_path_factory.mktemp("multipath") / "m.pth", LITE, **SMALL)


def test_given_proposals_are_scored_the_same(multipath, tmp_path):
    export, model = both(multipath, tmp_path / "m.onnx", "--given-proposals")
    images = pictures((64, 96), (64, 96), (64, 96))
    given = [random_boxes(images[0], count) * 1.2 for count in (9, 20, 0)]
    found, wanted = (one(images, 0.001, proposals=given) for one in (export, model))
    for index in range(2):
        assert_same_detections(found[index], wanted[index])
    assert found[2] == export(images[2], 0, proposals=given[2]) == {"detections": []}
    with pytest.raises(UserError, match="give it --proposals"):
        export(images[0])


def test_an_ensemble_is_averaged(multipath, tmp_path):
    other = torch.load(multipath)
    other["state_dict"]["roi_head.bbox_head.fc_cls.weight"] *= -1
    torch.save(other, tmp_path / "other.pth")
    result("ensemble", multipath, tmp_path / "other.pth", "--out", tmp_path / "both.pth")
    export, model = both(tmp_path / "both.pth", tmp_path / "m.onnx")
    (image,) = pictures((64, 96))
    assert_same_detections(export(image, 0.001), model(image, 0.001), share=0.9)


@pytest.mark.parametrize(
    "option, named",
    [
        ("model.test_cfg.rcnn.box_voting=0.5", "box_voting"),
        ("model.test_cfg.rcnn.pyramid.max_long_side=200", "pyramid"),
        ("model.test_cfg.rcnn.nms.type=soft_nms", "soft_nms"),
        ("model.test_cfg.rpn.nms.class_agnostic=True", "class_agnostic"),
        ("model.roi_head.bbox_roi_extractor.roi_layer.rounding=multipath", "rounding"),
        ("test_dataloader.dataset.pipeline.1.type=RandomHSVGain", "RandomHSVGain"),
    ],
)
def test_what_would_not_be_reproduced_is_refused(multipath, tmp_path, option, named):
    message = refusal("export", multipath, "--out", tmp_path / "out", "--cfg-options", option)
    assert "cannot reproduce" in message and named in message
    assert not list(tmp_path.iterdir())


def test_masks_and_stock_detectors_are_refused(tmp_path):
    masks = small(tmp_path / "a.pth", "multipath/multipath-lite-mask_coco", **SMALL)
    assert "a mask head" in refusal("export", masks, "--out", tmp_path / "out")
    stock = small(tmp_path / "b.pth", "implicit/rtmdet-tiny-implicit_coco")
    assert "RTMDet cannot be exported" in refusal("export", stock, "--out", tmp_path / "out")


@pytest.mark.parametrize("file", ["m.onnx", "m.xml"])
def test_an_encoder_gives_the_same_embedding(file, shapes, tmp_path):
    checkpoint = small(tmp_path / "m.pth", "cpc/cpc-lite_cifar10")
    export, model = both(checkpoint, tmp_path / file)
    images = pictures((96, 96), (50, 120))
    found, wanted = (np.array([x["embedding"] for x in one(images)]) for one in (export, model))
    np.testing.assert_allclose(found, wanted, atol=0.05 * np.abs(wanted[0] - wanted[1]).max())
    assert "gives none" in refusal("test", tmp_path / file, "--data", shapes)


def test_an_encoder_keeps_its_embedding_in_int8(shapes, tmp_path):
    checkpoint = small(tmp_path / "m.pth", "cpc/cpc-lite_cifar10")
    export, model = both(checkpoint, tmp_path / "m.xml", "--int8", "--data", shapes / "val")
    found, wanted = (
        np.array(one(shapes / "test/0001.jpg")["embedding"]) for one in (export, model)
    )
    assert 0 < np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


@pytest.fixture(scope="module")
def unit(tmp_path_factory):
    return several_tasks(tmp_path_factory.mktemp("unit") / "m.pth")


@pytest.mark.parametrize("kind, task", [("UniT", "things"), ("ImplicitUniT", "cells")])
def test_a_unit_detects_the_same(kind, task, shapes, tmp_path):
    checkpoint = several_tasks(tmp_path / "m.pth", kind)
    export, model = both(checkpoint, tmp_path / "m.onnx", "--task", task, task=task)
    images = pictures((64, 96), (96, 33))
    for found, wanted in zip(export(images, 0.001), model(images, 0.001), strict=True):
        assert_same_detections(found, wanted)
        best = [x["detections"][0].get("attributes", ()) for x in (found, wanted)]
        assert [one["label"] for one in best[0]] == [one["label"] for one in best[1]]
        assert len(best[0]) == (3 if task == "things" else 0)
    scores = [
        result("test", one, "--data", shapes, "--task", task)["metrics"]
        for one in (tmp_path / "m.onnx", checkpoint)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize(
    "task, file, text",
    [
        ("vqa", "m.onnx", ["What colour is the shape?", "is there"]),
        ("mood", "m.onnx", ["a good film", "the films", "bad bad bad red green blue circle"]),
        ("same", "m.xml", [("red", "a red square"), ("", "blue")]),
    ],
)
def test_a_unit_answers_the_same(unit, task, file, text, tmp_path):
    export, model = both(unit, tmp_path / file, "--task", task, task=task)
    image = pictures((64, 96))[0] if task == "vqa" else None
    for found, wanted in zip(*(one(image, 0, text=text) for one in (export, model)), strict=True):
        assert found["answer"] == wanted["answer"]
        scores = [{one["label"]: one["score"] for one in x["labels"]} for x in (found, wanted)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_a_unit_is_exported_task_by_task(unit, tmp_path):
    assert "cells, things, vqa, mood, same" in refusal("export", unit, "--out", tmp_path / "a")
