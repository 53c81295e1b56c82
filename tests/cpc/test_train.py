import copy
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from mmdet.registry import DATASETS, MODELS
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope

from commands import mim, mmunified, refusal, result
from mmunified.cpc.grid import PatchGrid
from mmunified.data.images import read_image
from mmunified.deploy.stored import StoredModel
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.configs import config_root
from mmunified.workflows.jobs import job_for
from models import config

CONFIGS = sorted(path.stem for path in (config_root() / "cpc").glob("*.py"))


def last(run):
    return read_checkpoint(Path(run["checkpoint"]).with_name("last.pth"))


def test_it_learns_and_leaves_its_results(pretrained):
    history = last(pretrained)["message_hub"]["runtime_info"]["history"]
    losses = [value for _, value in history["train/loss_infonce"]]
    assert losses[-1] < losses[0] - 0.5 and "train/infonce_accuracy" in history
    metrics = pretrained["validation"]["metrics"]
    assert metrics["cpc/accuracy"] == pytest.approx(max(dict(history["val/cpc/accuracy"]).values()))
    assert metrics["cpc/accuracy"] > 3 / (12 * 9) and metrics["cpc/spread"] > 0.1
    assert all(Path(pretrained[key]).stat().st_size for key in ("config", "curves", "samples"))


def test_the_checkpoint_holds_the_polyak_average(pretrained):
    checkpoint, key = last(pretrained), "backbone.stem.0.weight"
    averaged, raw = checkpoint["state_dict"][key], checkpoint["ema_state_dict"][f"module.{key}"]
    assert 0 < (averaged - raw).abs().max() < 0.01


def test_predict_writes_the_mean_of_the_feature_map(pretrained, stripes, tmp_path):
    path = stripes / "test/level/0.png"
    result("predict", pretrained["checkpoint"], path, "--out", tmp_path)
    (entry,) = json.loads((tmp_path / "predictions.json").read_text())
    rgb = torch.tensor(read_image(path)).flip(2).permute(2, 0, 1)[None] / 255
    (features,) = StoredModel.read(pretrained["checkpoint"]).build().backbone(rgb)
    wanted = features.mean((0, 2, 3))
    torch.testing.assert_close(torch.tensor(entry["embedding"]), wanted, atol=0.02, rtol=0.02)


def test_a_detector_takes_the_encoder_as_weights(pretrained, shapes, tmp_path):
    small = [
        "--cfg-options",
        "optim_wrapper.optimizer.lr=0",
        "train_dataloader.dataset.dataset.indices=4",
    ]
    words = ["--data", shapes, "--weights", pretrained["checkpoint"], "--epochs", 1, "--size", 64]
    status, _, log = mmunified("train", "faster-rcnn-cpc-lite", "--out", tmp_path, *words, *small)
    assert status == 0 and "missing" not in log and "unexpected" not in log, log
    encoder = read_checkpoint(pretrained["checkpoint"])["state_dict"]
    detector = read_checkpoint(tmp_path / "best.pth")["state_dict"]
    keys = [key for key in detector if key.startswith("backbone.")]
    assert len(keys) == 12 and all(torch.equal(detector[key], encoder[key]) for key in keys)
    message = refusal("train", "yolor-tiny", "--out", tmp_path / "other", *words)
    assert "backbone is not this model's" in message


def test_a_run_resumes_with_its_size_from_another_folder(stripes, tmp_path):
    command = ["train", "cpc-lite", "--size", 16, "--epochs", 1, "--out", tmp_path / "run"]
    whole = result(*command, "--data", stripes)
    resumed = result(*command, "--resume", "--data", shutil.copytree(stripes, tmp_path / "moved"))
    assert Config.fromfile(resumed["config"]).model.grid == dict(span=16, patch=8)
    assert resumed["validation"]["metrics"] == whole["validation"]["metrics"]


@pytest.mark.parametrize("name", ["cpc-lite_cifar10", "cpc-resnet161_imagenet", "cpc-v1_imagenet"])
def test_any_size_gives_a_grid_that_fits(name):
    shipped = config(f"cpc/{name}")
    for size in range(16, 321):
        cfg = copy.deepcopy(shipped)
        job_for(cfg).set_size(cfg, size)
        assert PatchGrid(**cfg.model.grid).span <= cfg.train_dataloader.dataset.size == size


def test_minutes_set_the_length(stripes, tmp_path, monkeypatch):
    monkeypatch.setattr("mmunified.workflows.pacing._seconds", lambda work, _: (work(), 60)[1])
    command = ["train", "cpc-lite", "--size", 16, "--data", stripes, "--out", tmp_path]
    # An epoch takes 4 minutes, without its validation and checkpoints.
    assert 2 <= result(*command, "--minutes", 30)["epochs"] <= 7


@pytest.mark.parametrize(
    "option, message",
    [
        ("model.grid.span=64", "images are (32, 32)"),
        ("model.grid.patch=4", "smaller than the backbone's stride"),
        ("model.head.directions=north", "'down'"),
        ("model.backbone.norm=group", "'layer'"),
        ("optim_wrapper.optimizer.lr=1e30", "not finite"),
    ],
)
def test_mistakes_are_named(option, message, stripes, tmp_path):
    command = ["train", "cpc-lite", "--data", stripes, "--out", tmp_path, "--batch-size", 4]
    assert message in refusal(*command, "--cfg-options", option)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if "lite" in n else pytest.mark.slow) for n in CONFIGS]
)
def test_config_trains_and_predicts(name, shapes, monkeypatch):
    init_default_scope("mmdet")
    monkeypatch.setenv("MMUNIFIED_DATA", str(shapes))
    cfg = config(f"cpc/{name}")
    job_for(cfg).use_data(cfg, shapes)
    job_for(cfg).set_size(cfg, 64)
    cfg.optim_wrapper.optimizer = dict(type="SGD", lr=0.1)  # Adam's state would take gigabytes.
    model = MODELS.build(cfg.model)
    train, test = (DATASETS.build(c.dataset) for c in (cfg.train_dataloader, cfg.test_dataloader))
    before = model.backbone.stem[0].weight.clone()
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    assert model.train_step(pseudo_collate([train[0]]), wrapper)["loss"].isfinite()
    assert not torch.equal(model.backbone.stem[0].weight, before)
    with torch.no_grad():
        (sample,) = model.eval().test_step(pseudo_collate([test[0]]))
    assert ("pred_embedding" if cfg.model.type == "CPC" else "pred_instances") in sample


@pytest.mark.slow
def test_mim_trains_and_tests_from_one_variable(stripes, tmp_path):
    path, work = config_root() / "cpc/cpc-lite_custom.py", ["--work-dir", tmp_path]
    options = ["--cfg-options", "train_cfg.max_epochs=1"]
    log = mim("train", "mmdet", path, *work, *options, data=stripes)
    assert all(name in log for name in ("loss_infonce", "infonce_accuracy", "cpc/accuracy"))
    log = mim("test", "mmdet", path, "--checkpoint", tmp_path / "best.pth", *work, data=stripes)
    assert "cpc/spread" in log


@pytest.mark.slow
def test_a_short_pretraining_beats_random_features_on_cifar(shared, tmp_path):
    with tarfile.open(shared / "data/cifar10/train.tar.gz") as archive:
        archive.extractall(tmp_path / "data", filter="data")
    words = ["--data", tmp_path / "data"]
    run = result("train", "cpc-lite", *words, "--out", tmp_path / "run", "--epochs", 4)
    linear = result("probe", run["checkpoint"], *words)["probes"]["linear"]
    assert linear["pretrained"] > linear["untrained"] + 0.06
