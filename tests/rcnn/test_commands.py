"""Proposals, masks, compression and ensembles, as users reach them."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import mmunified
from commands import mim, refusal, result
from mmunified.data.proposal_files import read_proposals
from mmunified.host.checkpoints import read_checkpoint
from mmunified.rcnn.low_rank import factorise
from ranks import mim_on_two_ranks

QUICK = [
    "model.backbone.model_name=resnet10t",
    "model.train_cfg.rcnn.sampler.num=16",
    "model.test_cfg.rpn.max_per_img=30",
    "train_cfg.val_interval=100",
]


def train(name, shapes, out, epochs, *more):
    settings = ["--size", 64, "--scratch", "--epochs", epochs, *more, "--cfg-options", *QUICK]
    return result("train", name, "--data", shapes, "--out", out, *settings)


@pytest.fixture(scope="module")
def masked(shapes, tmp_path_factory):
    return train("multipath-lite-mask", shapes, tmp_path_factory.mktemp("masked"), 6)


@pytest.fixture(scope="module")
def written(masked, shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("proposals") / "p.json"
    return result("proposals", masked["checkpoint"], "--data", shapes, "--out", out, "--max", 20)


@pytest.fixture(scope="module")
def second(written, shapes, tmp_path_factory):
    """A model with no mask head, trained on the first one's proposals."""
    out = tmp_path_factory.mktemp("second")
    return train("multipath-lite", shapes, out, 3, "--proposals", written["file"])


def pycocotools_ap(shapes, entries, kind):
    truth = COCO(shapes / "test/annotations.json")
    ids = {one["name"]: one["id"] for one in truth.dataset["categories"]}
    records = [
        dict(
            image_id=n, category_id=ids[one["label"]], score=one["score"], segmentation=one["mask"]
        )
        for n, entry in enumerate(entries, start=1)
        for one in entry["detections"]
    ]
    evaluation = COCOeval(truth, truth.loadRes(records), kind)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


@pytest.mark.parametrize("from_proposals", [False, True])
def test_mask_ap_is_pycocotools(from_proposals, masked, second, written, shapes, tmp_path):
    checkpoint = (second if from_proposals else masked)["checkpoint"]
    given = ["--proposals", written["file"]] if from_proposals else []
    found = result("test", checkpoint, "--data", shapes, *given)["metrics"]["coco/segm_mAP"]
    result("predict", checkpoint, shapes / "test", "--out", tmp_path, "--score", 0, *given)
    entries = json.loads((tmp_path / "predictions.json").read_text())
    assert found > 0.05
    assert found == pytest.approx(pycocotools_ap(shapes, entries, "segm"), abs=1e-6)


def test_training_on_a_file_standardises_targets_and_still_predicts_without_one(second, shapes):
    state = read_checkpoint(second["checkpoint"])["state_dict"]
    assert (state["roi_head.bbox_head.statistics.std"] != 1).all()
    assert (
        result("test", second["checkpoint"], "--data", shapes)["metrics"]["coco/bbox_mAP_50"] > 0.1
    )
    predictor = mmunified.load(
        second["checkpoint"], cfg_options={"model.test_cfg.rcnn.regress": False}
    )
    image, box = shapes / "test/0001.jpg", [12, 9, 60, 75]
    found = predictor(image, score=0, proposals=[box])["detections"]
    np.testing.assert_allclose([one["box"] for one in found], [box] * len(found), atol=1e-3)
    assert found and predictor([image], proposals=[[]]) == [{"detections": []}]


def test_recall_and_ap_against_the_number_of_proposals(second, written, shapes, tmp_path):
    rows = written["scores"]
    assert [row["proposals"] for row in rows] == [10, 20] and rows[1]["recall50"] > 0.7
    truth = json.loads((shapes / "test/annotations.json").read_text())
    perfect = [{**one, "score": 1} for one in truth["annotations"][::2]]
    (tmp_path / "half.json").write_text(json.dumps(perfect))
    command = ["proposals", tmp_path / "half.json", "--data", shapes, "--split", "test"]
    row = result(*command, "--out", tmp_path / "half.pkl")["scores"][-1]
    share = len(perfect) / len(truth["annotations"])
    assert row["recall50"] == row["average_recall"] == pytest.approx(share)
    assert row["AP"] == pytest.approx(share, abs=0.01)
    command[1] = tmp_path / "half.pkl"
    row = result(*command, "--detector", second["checkpoint"])["scores"][-1]
    wanted = result("test", second["checkpoint"], "--data", shapes, "--proposals", command[1])
    assert row["detector_AP"] == wanted["metrics"]["coco/bbox_mAP"]
    assert "exists" in refusal(*command, "--out", command[1])


@pytest.mark.legacy
@pytest.mark.skipif(not hasattr(cv2, "ximgproc"), reason="needs OpenCV's contributed modules")
def test_selective_search_on_a_folder_of_images(shapes, tmp_path):
    from torchvision.ops import box_convert, box_iou

    (tmp_path / "photos").mkdir()
    shutil.copy(shapes / "test/0001.jpg", tmp_path / "photos")
    command = ["proposals", "selective-search", "--data", tmp_path / "photos"]
    assert result(*command, "--out", tmp_path / "p.pkl")["scores"] == []
    found = read_proposals(tmp_path / "p.pkl").by_name["photos/0001.jpg"]["bboxes"]
    labels = json.loads((shapes / "test/annotations.json").read_text())["annotations"]
    truth = torch.tensor([one["bbox"] for one in labels if one["image_id"] == 1])
    assert box_iou(box_convert(truth, "xywh", "xyxy"), torch.tensor(found)).amax(1).min() > 0.8


def test_factors_are_the_truncated_svd():
    torch.manual_seed(0)
    layer = torch.nn.Linear(90, 40)
    u, s, vh = np.linalg.svd(layer.weight.detach().double())
    found = factorise(layer, 7)
    product = found["1.weight"] @ found["0.weight"]
    np.testing.assert_allclose(product, u[:, :7] * s[:7] @ vh[:7], atol=1e-5)
    np.testing.assert_allclose(found["0.weight"].norm(dim=1), s[:7], atol=1e-5)


def test_compress(masked, shapes, tmp_path):
    command = ["compress", masked["checkpoint"], "--out", tmp_path / "small.pth"]
    report = result(*command, "--data", shapes, "--ranks", 100, 60)
    saved = 5 * (784 * 128 - 100 * (784 + 128) + 128 * 128 - 60 * 256)
    assert report["before"]["parameters"] - report["after"]["parameters"] == saved
    assert report["after"]["AP50"] == pytest.approx(report["before"]["AP50"], abs=0.1)
    model = init_detector(report["config"], report["checkpoint"], device="cpu")
    assert sum(p.numel() for p in model.parameters()) == report["after"]["parameters"]
    image = str(shapes / "test/0001.jpg")
    best = mmunified.load(report["checkpoint"])(image, score=0)["detections"][0]["box"]
    np.testing.assert_allclose(
        inference_detector(model, image).pred_instances.bboxes[0], best, atol=0.05
    )
    assert "already" in refusal("compress", report["checkpoint"], "--out", tmp_path / "again.pth")


def test_an_ensemble_of_a_model_with_itself_is_that_model(masked, shapes, tmp_path):
    path, image = masked["checkpoint"], shapes / "test/0001.jpg"
    joined = result("ensemble", path, path, "--out", tmp_path / "two.pth")["checkpoint"]
    found, wanted = (mmunified.load(one)(image, score=0.05)["detections"] for one in (joined, path))
    assert wanted and found == wanted
    ranks = result("compress", joined, "--out", tmp_path / "small.pth")["ranks"]
    assert ranks["ensemble.0.roi_head.bbox_head.towers.4.fc6"] == 64


def test_models_that_these_commands_do_not_fit(trained, masked, written, shapes, tmp_path):
    yolor, out = trained["checkpoint"], ["--out", tmp_path / "a.pth"]
    assert "two-stage" in refusal("compress", yolor, *out)
    assert "not a single Fast R-CNN" in refusal("ensemble", masked["checkpoint"], yolor, *out)
    assert "takes none" in refusal("test", yolor, "--data", shapes, "--proposals", written["file"])


def test_mim_augments_at_test_time(second, shapes, tmp_path):
    command = ["test", "mmdet", second["config"], "--checkpoint", second["checkpoint"]]
    log = mim(*command, "--work-dir", tmp_path, "--tta")
    found = float(log.rpartition("coco/bbox_mAP: ")[2].split()[0])
    wanted = second["validation"]["metrics"]["coco/bbox_mAP"]
    assert 0.5 * wanted < found != round(wanted, 4)


@pytest.mark.slow
def test_two_ranks_cross_from_the_first_phase_to_the_second(masked, tmp_path):
    phases = ["model.train_cfg.frozen_trunk_steps=3", "find_unused_parameters=True"]
    options = ["--cfg-options", *phases, "train_cfg.max_epochs=1"]
    log = mim_on_two_ranks("train", masked["config"], "--work-dir", tmp_path, *options)
    assert "coco/segm_mAP" in log and read_checkpoint(tmp_path / "last.pth")["meta"]["iter"] == 12
