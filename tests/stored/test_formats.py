"""A small file of each released format, with what its model found when it was saved."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools import mask as coco

import mmunified
from commands import result
from mmunified.host.checkpoints import read_checkpoint

HERE = Path(__file__).parent


def assert_same_results(model, record):
    for row in json.loads((HERE / record).read_text()):
        image = None if row["asked"].get("task") == "sst2" else HERE / "shapes.jpg"
        found, wanted = model(image, score=0.001, **row["asked"]), row["result"]
        assert found.keys() == wanted.keys() and found.get("answer") == wanted.get("answer")
        assert found.get("embedding") == pytest.approx(wanted.get("embedding"), abs=1e-4)
        for key in wanted.keys() & {"detections", "labels"}:
            for one, other in zip(found[key][: len(wanted[key])], wanted[key], strict=True):
                assert one["label"] == other["label"]
                assert one["score"] == pytest.approx(other["score"], abs=1e-4)
                assert one.get("box") == pytest.approx(other.get("box"), abs=0.01)
                if "mask" in other:
                    assert coco.iou([one["mask"]], [other["mask"]], [0]) > 0.99


@pytest.mark.legacy
@pytest.mark.parametrize("name", sorted(path.stem for path in HERE.glob("*.pth")))
def test_a_checkpoint_still_predicts_the_same(name):
    options = {} if name.endswith("cpc") else {"model.test_dtype": "float32"}
    assert_same_results(mmunified.load(HERE / f"{name}.pth", "cpu", options), f"{name}.json")


def test_exports_still_predict_the_same(tmp_path):
    shutil.unpack_archive(HERE / "format-1-openvino.zip", tmp_path)
    for export in (HERE / "format-1.onnx", tmp_path):
        assert_same_results(mmunified.load(export, "cpu"), "format-1.json")


@pytest.mark.legacy
@pytest.mark.parametrize("suffix", ["pkl", "json"])
def test_a_proposal_file_still_holds_the_same(suffix, tmp_path):
    shutil.unpack_archive(HERE / "format-1-run.zip", tmp_path)
    stored, copy = HERE / f"format-1-proposals.{suffix}", tmp_path / "copy.json"
    assert result("proposals", stored, "--data", tmp_path / "data", "--out", copy)["images"] == 6
    found, wanted = (
        json.loads(path.read_text())["annotations"] for path in (copy, stored.with_suffix(".json"))
    )
    for one, other in zip(found, wanted, strict=True):
        assert (one["image_id"], one["segmentation"]) == (other["image_id"], other["segmentation"])
        np.testing.assert_allclose(one["bbox"], other["bbox"], atol=0.002)
        assert one["score"] == pytest.approx(other["score"])


@pytest.mark.legacy
def test_a_run_still_resumes(tmp_path):
    """It was stopped after two of three epochs, of two steps each."""
    shutil.unpack_archive(HERE / "format-1-run.zip", tmp_path)
    before = read_checkpoint(tmp_path / "last.pth")
    result("train", "yolor-tiny", "--data", tmp_path / "data", "--out", tmp_path, "--resume")
    after = read_checkpoint(tmp_path / "last.pth")
    assert [(one["meta"]["epoch"], one["meta"]["iter"]) for one in (before, after)] == [
        (2, 4),
        (3, 6),
    ]
    old, new = (one["meta"]["mmunified_curves"]["history"]["train/loss"] for one in (before, after))
    assert new[:2] == old and len(new) == 3
    assert after["ema_state_dict"]["steps"] == before["ema_state_dict"]["steps"] + 2
    assert max(state["step"] for state in after["optimizer"]["state"].values()) == 6
    weights = [
        torch.cat([x.flatten() for key, x in one["state_dict"].items() if x.dim() == 4])
        for one in (before, after)
    ]
    assert 0 < (weights[1] - weights[0]).norm() < 0.05 * weights[0].norm()
