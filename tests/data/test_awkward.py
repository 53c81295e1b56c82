"""Every family, and every way to predict, sees awkward data as it would see clean data."""

import os
import re
from pathlib import Path
from unittest.mock import patch

import mmengine
import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.registry import DATASETS, METRICS
from mmdet.structures.bbox import get_box_tensor
from mmengine.dataset import pseudo_collate
from mmengine.registry import init_default_scope
from mmengine.runner import set_random_seed
from PIL import Image

import families
import mmunified
from commands import mim, result
from data.awkward import SAVERS, UNUSABLE, class_of, scene, write_awkward
from data.layouts import coco_folder
from exports import assert_same_detections, small, table
from mmunified.cpc.datasets import image_paths
from mmunified.data import coco
from mmunified.data.images import read_image
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.configs import config_root
from mmunified.host.runner import quiet_runner
from mmunified.host.safe_config import parse_config
from mmunified.workflows.settings import components
from models import config
from unit_parts import write_bert

DETECTORS = [
    *("yolor/yolor-tiny", "fast_rcnn/fast-rcnn-vgg16", "multipath/multipath-lite"),
    *("unit/unit-lite", "unified/yolor-multipath-tiny", "implicit/rtmdet-tiny-implicit"),
]
USABLE = {*SAVERS, "background.bmp"}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return write_awkward(tmp_path_factory.mktemp("awkward") / "mes données")


@pytest.fixture
def custom(awkward, monkeypatch):
    init_default_scope("mmdet")
    monkeypatch.setenv("MMUNIFIED_DATA", str(awkward))
    return lambda name: config(f"{name}_custom")


def assert_shows(pixels, split, name):
    """(3, H, W) at any size. The object is white, and the ground dark but not black."""
    wanted = Image.fromarray(scene(split, name)[0][..., 0]).resize(pixels.shape[:0:-1])
    assert np.abs(pixels.numpy() - np.asarray(wanted, float)).mean() < 4, name


@pytest.mark.parametrize("name", DETECTORS)
def test_testing_sees_the_true_pixels_and_scores_the_true_boxes_as_perfect(name, custom):
    cfg = custom(name)
    dataset, metric = DATASETS.build(cfg.test_dataloader.dataset), METRICS.build(cfg.test_evaluator)
    assert dataset.metainfo["classes"] == ("box", "Crate")
    assert {path.name for path in image_paths(dataset)} == USABLE
    metric.dataset_meta = dataset.metainfo
    for packed in dataset:
        sample, boxes, labels = packed["data_samples"], [], []
        if (file := Path(sample.img_path).name) in SAVERS:
            height, width = np.round(np.multiply(sample.ori_shape, sample.scale_factor[::-1]))
            assert_shows(packed["inputs"][:, : int(height), : int(width)], "val", file)
            boxes, labels = [scene("val", file)[1]], [class_of(file) == "Crate"]
        found = dict(bboxes=torch.tensor(boxes), labels=torch.tensor(labels).long())
        found["scores"] = torch.ones(len(boxes))
        metric.process(None, [sample.metainfo | dict(pred_instances=found)])
    assert metric.evaluate(len(dataset))["coco/bbox_mAP"] == 1


@pytest.mark.parametrize("name", DETECTORS)
def test_training_boxes_lie_on_their_objects(name, custom):
    cfg = custom(name)
    for part in components(cfg.train_dataloader):
        part.update({"prob": 0} if part.get("type") == "CachedMixUp" else {})
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    assert {path.name for path in image_paths(dataset)} == USABLE
    set_random_seed(0)
    brightness = []
    for packed in map(dataset.__getitem__, range(len(dataset))):
        for x1, y1, x2, y2 in get_box_tensor(packed["data_samples"].gt_instances.bboxes).int():
            if min(x2 - x1, y2 - y1) > 20:
                brightness.append(packed["inputs"].amax(0)[y1:y2, x1:x2].float().mean())
    assert len(brightness) >= 10 and min(brightness) > 140


def test_pretraining_sees_the_true_pixels(custom):
    cfg = custom("cpc/cpc-lite")
    for split in "train", "val":
        dataset = DATASETS.build(cfg[f"{split}_dataloader"].dataset)
        seen = {Path(one["data_samples"].img_path).name: one["inputs"] for one in dataset}
        assert seen.keys() == USABLE
        for name in SAVERS:
            assert_shows(seen[name], split, name)


@pytest.mark.parametrize("name", ["yolor/yolor-tiny", "multipath/multipath-lite", "unit/unit-lite"])
def test_every_way_to_predict_sees_the_same_image(name, awkward, tmp_path):
    sizes = dict(backbone__model_name="resnet10t", test_cfg__rpn__max_per_img=10)
    options = dict(test_dtype="float32") | (sizes if "multipath" in name else {})
    checkpoint = small(tmp_path / "a.pth", f"{name}_coco", **options)
    ours = mmunified.load(checkpoint)
    inferencer = DetInferencer(None, str(checkpoint), "cpu", palette="coco", show_progress=False)
    stored = parse_config(read_checkpoint(checkpoint)["meta"]["cfg"])
    stock = init_detector(stored, str(checkpoint), "coco", "cpu")
    for file in (
        "turned.JPG",
        "turned é.png",
        "turned 2.webp",
        "turned 3.tif",
        "alpha 2.TIFF",
        "12 bits.png",
    ):
        path = awkward / "val/my photos" / file
        wanted = ours(read_image(path), score=0.001)
        for given in path, Image.open(path):
            assert_same_detections(ours(given, score=0.001), wanted)
        best = table(wanted)[:3, 0]
        found = inference_detector(stock, str(path)).pred_instances.scores
        np.testing.assert_allclose(found[:3], best, 1e-3)
        found = inferencer(str(path), no_save_pred=True)["predictions"][0]["scores"]
        np.testing.assert_allclose(found[:3], best, 1e-3)


@pytest.mark.slow
def test_an_export_scores_the_folder_as_its_checkpoint_does(awkward, tmp_path):
    run = result(
        "train", "yolor-tiny", "--data", awkward, "--out", tmp_path, "--size", 96, "--epochs", 80
    )
    result("export", run["checkpoint"], "--out", tmp_path / "onnx")
    tested = result("test", tmp_path / "onnx", "--data", awkward)
    assert tested["images"] == len(USABLE)
    wanted = run["validation"]["metrics"]["coco/bbox_mAP_50"]
    assert tested["metrics"]["coco/bbox_mAP_50"] == pytest.approx(wanted, abs=0.05) and wanted > 0.3
    turned = awkward / "val/my photos/turned 2.webp"
    result("predict", tmp_path / "onnx", turned, "--out", tmp_path / "p", "--score", 0.001)
    best = mmengine.load(tmp_path / "p/predictions.json")[0]["detections"][0]["box"]
    np.testing.assert_allclose(best, scene("val", "turned 2.webp")[1], atol=12)


@pytest.mark.parametrize("model", ["yolor-tiny", "cpc-lite"])
def test_a_command_reads_the_labels_once_and_the_next_sees_an_edit(model, tmp_path):
    data = write_awkward(tmp_path / "data")
    for path in data.rglob("*.*"):
        os.utime(path, (0, 0))
    options = "--out", tmp_path / "run", "--size", 32, "--epochs", 1
    with patch.object(coco, "_load", wraps=coco._load) as load:
        run = result("train", model, "--data", data, *options)
    assert sorted(call.args[0].parent.name for call in load.mock_calls) == ["train", "val"]
    labels = data / "val/_annotations.coco.json"
    labels.write_bytes(labels.read_bytes().replace(b"alpha.png", b"other.png"))  # as long as before
    os.utime(labels, (0, 0))
    assert result("test", run["checkpoint"], "--data", data)["images"] == len(USABLE) - 1


def test_mim_trains_and_tests_and_names_what_it_left_out(awkward, tmp_path):
    custom = config_root() / "yolor/yolor-tiny_custom.py"
    options = ["--work-dir", tmp_path, "--cfg-options", "train_dataloader.dataset.size=64"]
    options += [f"{stage}_dataloader.dataset.pipeline.2.size=64" for stage in ("val", "test")]
    log = mim("train", "mmdet", custom, *options, "train_cfg.max_epochs=2", data=awkward)
    report = log.partition("COCO labels")[2].partition("Epoch(train)")[0]
    assert re.search(rf"train +{len(USABLE)} images +{len(SAVERS)} boxes", report)
    assert all(name in report for name in UNUSABLE)
    options = ["--checkpoint", tmp_path / "last.pth", "--out", tmp_path / "found.pkl", *options]
    mim("test", "mmdet", custom, *options, data=awkward)
    tested = {Path(one["img_path"]).name: one for one in mmengine.load(tmp_path / "found.pkl")}
    assert tested.keys() == USABLE
    assert all(one["ori_shape"] == (64, 96) for one in tested.values())
    assert all(tested[name]["instances"][0]["bbox"] == scene("val", name)[1] for name in SAVERS)


@pytest.mark.parametrize(
    "family", ["yolor", "fast-rcnn", "multipath", "unit", "yolor-multipath", "unit-implicit"]
)
def test_a_batch_of_background_trains(family, shapes, tmp_path):
    write_bert(tmp_path / "bert")
    cfg = families.small_run(family, tmp_path, shapes)
    scenes = {"a": [], "b": [], "c": [("circle", 5, 5, 30, 30)]}
    empty = coco_folder(tmp_path / "train", scenes, ids={"circle": 1})
    for part in components(cfg.train_dataloader):
        if part.get("type") == "FolderDataset":
            part.update(source=str(empty), split="all", indices=2)
    cfg.work_dir = str(tmp_path / "run")
    with quiet_runner(cfg) as runner:
        dataset, model = DATASETS.build(cfg.train_dataloader.dataset), runner.model
        batch = pseudo_collate([dataset[0], dataset[1]])
        assert not any(len(sample.gt_instances) for sample in batch["data_samples"])
        terms = model(**model.data_preprocessor(batch, True), mode="loss")
    loss, logged = model.parse_losses(terms)
    loss.backward()
    assert 0 < loss < 1e4 and all(v == 0 for k, v in logged.items() if re.search("box|iou", k))
    # DDP needs a gradient for every parameter.
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", ["yolor/yolor-tiny", "unit/unit-lite", "cpc/cpc-lite"])
def test_an_image_that_is_damaged_during_a_run_is_named(name, custom, tmp_path, monkeypatch):
    monkeypatch.setenv("MMUNIFIED_DATA", str(write_awkward(tmp_path)))
    dataset = DATASETS.build(custom(name).train_dataloader.dataset)
    (tmp_path / "train/my photos/grey.png").write_bytes(b"")
    with pytest.raises(UserError, match="grey.png is damaged"):
        list(map(dataset.__getitem__, range(len(dataset))))
