"""mmdet's own tools, on our configs."""

import re

import mmengine
import pytest

from commands import mim, result
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.configs import config_root

CUSTOM = config_root() / "yolor/yolor-tiny_custom.py"
SMALL = ["train_dataloader.dataset.size=64", "val_dataloader.dataset.pipeline.2.size=64"]


def logged_ap(log):
    return float(re.findall(r"coco/bbox_mAP: ([\d.]+)", log)[-1])


@pytest.mark.legacy
def test_train_from_one_setting_and_resume(shapes, tmp_path):
    command = ["train", "mmdet", CUSTOM, "--work-dir", tmp_path, "--amp", "--auto-scale-lr"]
    options = ["--cfg-options", *SMALL, "train_dataloader.batch_size=16"]
    log = mim(*command, *options, "train_cfg.max_epochs=1", data=shapes)
    assert log.index("96 images") < log.index("Epoch(train)")
    assert "Scaling the original LR by 2.0" in log
    log = mim(*command, "--resume", *options, "train_cfg.max_epochs=2", data=shapes)
    assert "resumed epoch: 1, iter: 6" in log and "val_loss" in log
    last = read_checkpoint(tmp_path / "last.pth")
    assert (last["meta"]["iter"], last["meta"]["dataset_meta"]["classes"][0]) == (12, "circle")


def test_mim_test_agrees_with_ours_and_writes_its_outputs(trained, shapes, tmp_path):
    command = ["test", "mmdet", trained["config"], "--checkpoint", trained["checkpoint"]]
    command += ["--work-dir", tmp_path]
    log = mim(*command, "--out", tmp_path / "found.pkl", "--show-dir", tmp_path / "pictures")
    wanted = result("test", trained["checkpoint"], "--data", shapes)["metrics"]["coco/bbox_mAP"]
    assert logged_ap(log) == pytest.approx(wanted, abs=1e-4)
    assert (
        len(mmengine.load(tmp_path / "found.pkl")) == len(list(tmp_path.glob("pictures/*"))) == 16
    )
    augmented = logged_ap(mim(*command, "--tta"))
    assert augmented != logged_ap(log) and augmented > 0.7 * wanted


def test_a_runs_config_trains_again_and_spares_earlier_results(trained, tmp_path):
    (tmp_path / "best.pth").write_text("earlier")
    options = ["--cfg-options", *SMALL, "train_cfg.max_epochs=1"]
    mim("train", "mmdet", trained["config"], "--work-dir", tmp_path, *options)
    assert read_checkpoint(tmp_path / "best.pth")["meta"]["epoch"] == 1
    assert next(tmp_path.glob("before_*/best.pth")).read_text() == "earlier"
