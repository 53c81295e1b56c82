import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import mmdet
import pytest
import torch
from mmengine.config import Config

from commands import mmunified, refusal, result
from mmunified.data.synthetic import write_shapes
from mmunified.engine import BestAndLastCheckpointHook
from mmunified.host.checkpoints import read_checkpoint
from mmunified.workflows import pacing, settings
from mmunified.workflows.own_data import use_data
from mmunified.yolor.variants import ANCHORS
from models import config
from small_sets import write_letters

# With no learning, a run's checkpoint shows the weights that it started from.
FROZEN = ["--epochs", 1, "--size", 64, "--cfg-options", "optim_wrapper.optimizer.lr=0"]


def renamed(shapes, folder, **names):
    """A copy of the data with other class names, and with ids that run the other way."""
    shutil.copytree(shapes, folder)
    for path in folder.glob("*/annotations.json"):
        labels = json.loads(path.read_text())
        for category in labels["categories"]:
            category.update(
                id=9 - category["id"], name=names.get(category["name"], category["name"])
            )
        for annotation in labels["annotations"]:
            annotation["category_id"] = 9 - annotation["category_id"]
        path.write_text(json.dumps(labels))
    return folder


@pytest.mark.legacy
def test_it_learns_and_leaves_its_results(trained):
    assert trained["validation"]["metrics"]["coco/bbox_mAP_50"] > 0.5
    assert list(trained["validation"]["per_class"]) == ["circle", "square", "triangle"]
    assert all(Path(trained[key]).stat().st_size for key in ("config", "curves", "samples"))

    last = read_checkpoint(Path(trained["checkpoint"]).with_name("last.pth"))
    history = last["message_hub"]["runtime_info"]["history"]
    scores = dict(history["val/coco/bbox_mAP"])
    assert scores[trained["best_epoch"]] == max(scores.values())
    assert trained["validation"]["metrics"]["coco/bbox_mAP"] == pytest.approx(max(scores.values()))
    assert history["val/val_loss"][-1][1] < history["val/val_loss"][0][1]


def test_testing_maps_classes_by_name(trained, shapes, tmp_path):
    wanted = result("test", trained["checkpoint"], "--data", shapes)
    other = renamed(shapes, tmp_path / "data", circle="Circle")
    found = result("test", trained["checkpoint"], "--data", other)
    assert {**found, "report": wanted["report"]} == wanted
    assert wanted["split"] == "test"
    assert "only train, val, test" in refusal(
        "test", trained["checkpoint"], "--data", other, "--split", "x"
    )


def test_data_without_splits_is_tested_on_what_was_not_trained_on(trained, shapes, tmp_path):
    shutil.copytree(shapes / "test", tmp_path / "new")
    found = result("test", trained["checkpoint"], "--data", tmp_path / "new")
    assert (found["split"], found["images"]) == ("all", 16)

    shutil.copytree(shapes / "train", tmp_path / "moved")
    shutil.copy(shapes / "val" / "0001.jpg", tmp_path / "moved")
    found = result("test", trained["checkpoint"], "--data", tmp_path / "moved")
    assert (found["images"], found["trained_on"]) == (1, {"left_out": 95, "scored": 0})
    text = mmunified("test", trained["checkpoint"], "--data", shapes, "--split", "train")[1]
    assert "96 images that it was trained on were scored" in text


def test_fine_tuning_keeps_the_rows_it_can_and_names_the_rest(trained, shapes, tmp_path):
    data = renamed(shapes, tmp_path / "data", square="block", triangle="block")
    command = ["train", "yolor-tiny", "--data", data, "--out", tmp_path / "run"]
    status, _, log = mmunified(*command, "--weights", trained["checkpoint"], *FROZEN)
    assert status == 0
    assert "new classes (block) in: bbox_head.predictors.0." in log
    old = read_checkpoint(trained["checkpoint"])["state_dict"]
    new = read_checkpoint(tmp_path / "run/best.pth")
    assert new["meta"]["dataset_meta"]["classes"] == ("block", "circle")
    for name, tensor in new["state_dict"].items():
        if tensor.shape != old[name].shape:
            rows, old_rows = tensor.unflatten(0, (3, 7)), old[name].unflatten(0, (3, 8))
            assert torch.equal(rows[:, [0, 1, 2, 3, 4, 6]], old_rows[:, :6]), name
            assert name in log
        elif name.endswith(("weight", "bias", "prior")):
            assert torch.equal(tensor, old[name]), name


def test_weights_are_read_once(trained, shapes, tmp_path, monkeypatch):
    files, load = [], torch.load
    for name in ("torch.load", "mmunified.host.checkpoints._torch_load"):
        monkeypatch.setattr(name, lambda *a, **k: files.append(a[0]) or load(*a, **k))
    monkeypatch.setattr(
        BestAndLastCheckpointHook, "before_train", Mock(side_effect=KeyboardInterrupt)
    )
    command = ["train", "yolor-tiny", "--data", shapes, "--out", tmp_path, "--size", 64]
    assert mmunified(*command, "--weights", trained["checkpoint"])[0] == 130 and len(files) == 1


def test_weights_of_another_model_are_refused(trained, shapes, tmp_path):
    command = ["train", "yolor-resnet18", "--data", shapes, "--out", tmp_path]
    message = refusal(*command, "--weights", trained["checkpoint"], *FROZEN, "model.variant=csp")
    assert "choose the model that it was trained as" in message


def test_an_interrupted_run_resumes_with_its_own_schedule(shapes, tmp_path, monkeypatch):
    def interrupt(hook, runner):
        if runner.epoch == 2:
            hook._save(runner, "last.pth")
            raise KeyboardInterrupt

    command = ["train", "yolor-tiny", "--data", shapes, "--out", tmp_path, "--size", 64]
    with monkeypatch.context() as patch:
        patch.setattr(BestAndLastCheckpointHook, "before_train_epoch", interrupt)
        assert mmunified(*command, "--epochs", 3)[0] == 130
    assert "add --resume" in refusal(*command)
    write_shapes(tmp_path / "other", {"train": 8, "val": 2}, seed=1)
    assert "give its own data" in refusal(*command, "--resume", "--data", tmp_path / "other")
    moved = shutil.copytree(shapes, tmp_path / "moved")
    assert result(*command, "--minutes", 30, "--resume", "--data", moved)["epochs"] == 3
    last = read_checkpoint(tmp_path / "last.pth")
    assert last["meta"]["iter"] == last["ema_state_dict"]["steps"] == 36
    history = last["message_hub"]["runtime_info"]["history"]
    assert [epoch for epoch, _ in history["train/loss"]] == [1, 2, 3]
    cfg = Config.fromfile(tmp_path / "config.py")
    assert (cfg.resume, cfg.test_dataloader.dataset.source) == (False, str(moved))


@pytest.mark.parametrize(
    "kind, size, refitted", [("dozen-small", 96, True), ("one-large", 160, False)]
)
def test_anchors_are_refitted_only_where_they_cover_badly(kind, size, refitted, tmp_path):
    data = write_letters(tmp_path / "data", kind, [("train", 16), ("val", 2)])
    command = ["train", "yolor-tiny", "--data", data, "--out", tmp_path / "run"]
    log = mmunified(*command, "--epochs", 1, "--size", size)[2]
    assert ("refitted to cover 100.0%" in log) == refitted
    anchors = read_checkpoint(tmp_path / "run/best.pth")["state_dict"]["bbox_head.anchors"]
    assert (
        anchors.max() < 10 if refitted else torch.equal(anchors, torch.tensor(ANCHORS[3]).float())
    )


def test_a_diverged_run_stops_and_names_its_images(shapes, tmp_path):
    command = ["train", "yolor-tiny", "--data", shapes, "--out", tmp_path, *FROZEN]
    message = refusal(*command, "optim_wrapper.optimizer.lr=1e30")
    assert "not finite" in message and str(shapes / "train") in message


@pytest.mark.parametrize("first, later, validation, wanted", [(2, 2, 1, 41), (30, 10, 10, 3)])
def test_minutes_buy_epochs(first, later, validation, wanted, trained, monkeypatch):
    monkeypatch.setattr(pacing, "_epoch_seconds", lambda *_: (first, later))
    monkeypatch.setattr(pacing, "_validation_seconds", lambda *_: validation)
    monkeypatch.setattr(pacing, "_saving_seconds", lambda _: 0)
    monkeypatch.setattr(pacing.time, "monotonic", lambda: 0)
    assert pacing.epochs_within(Config.fromfile(trained["config"]), deadline=104) == wanted


def test_a_budget_below_one_epoch_is_refused(shapes, tmp_path):
    command = ["train", "yolor-tiny", "--data", shapes, "--out", tmp_path, "--size", 64]
    assert "raise --minutes" in refusal(*command, "--minutes", 0.01)


def test_size_scales_a_stock_pipeline():
    cfg = config("implicit/rtmdet-tiny-implicit_coco")
    settings.set_size(cfg, 320)
    _, _, mosaic, resize, crop, *_ = cfg.train_dataloader.dataset.pipeline
    assert (mosaic.img_scale, resize.scale, crop.crop_size) == ((320, 320), (640, 640), (320, 320))
    assert resize.ratio_range == (0.5, 2.0)
    assert cfg.val_dataloader.dataset.pipeline[1].scale == (320, 320)


def test_epochs_stretch_a_stock_schedule():
    cfg = Config.fromstring("_base_ = 'mmdet::_base_/schedules/schedule_1x.py'", ".py")
    settings.set_epochs(cfg, 36, steps_per_epoch=10)
    warmup, steps = cfg.param_scheduler
    assert (warmup.end, steps.end, steps.milestones) == (90, 36, [24, 33])


@pytest.mark.parametrize(
    "words, message",
    [
        (["yolor-huge"], "mmunified list"),
        (["yolor-tiny", "--weights", "absent.pth"], "absent.pth"),
        (["yolor-tiny", "--cfg-options", "lr"], "KEY=VALUE"),
        (["yolor-tiny", "--cfg-options", "model.bbox_head.align.operator=divide"], "'divide'"),
        (["yolor-tiny", "--cfg-options", "model.bbox_head.align=add"], "align.operator"),
        (["yolor-tiny", "--cfg-options", "model.bbox_head.refine.std=abc"], "refine.std='abc'"),
        (["yolor-tiny", "--cfg-options", "model.task_heads.label.width=3"], "task_heads.label"),
        (["yolor-tiny", "--cfg-options", "model.bbox_head.num_classes=5"], "num_classes=3"),
        (["yolor-tiny", "--cfg-options", "optimizer.lr=0.1"], "has no optimizer"),
        (["yolor-tiny", "--cfg-options", "train_dataloader.batchsize=2"], "batchsize"),
        (
            ["yolor-tiny", "--cfg-options", "model.train_cfg.assigner.type=SimOTAAssigner"],
            "YOLORSim",
        ),
        (["yolor-tiny", "--cfg-options", "model.bbox_head.depth=3"], "depth"),
        (["yolor-tiny", "--cfg-options", "model.neck.type=Absent"], "Absent"),
        (["yolor-tiny", "--cfg-options", "model.test_cfg.score_thr=low"], "give a number"),
        (["yolor-tiny", "--cfg-options", "train_cfg.val_interval=0"], "val_interval"),
        (["yolor-tiny", "--cfg-options", "train_cfg.val_begin=9999"], "val_begin"),
        (["yolor-tiny", "--cfg-options", "default_hooks.checkpoint=None"], "writes best.pth"),
        (["yolor-tiny", "--cfg-options", "train_dataloader=3"], "--cfg-options train_dataloader"),
        (["yolor-tiny", "--cfg-options", "randomness.seed=-1"], "Seed must be"),
    ],
)
def test_mistakes_are_named(words, message, shapes, tmp_path):
    assert message in refusal("train", "--data", shapes, "--out", tmp_path, *words)


@pytest.mark.parametrize(
    "model, fetcher",
    [
        ("yolor-resnet18", "timm.models._builder.load_pretrained"),
        ("rtmdet-tiny-implicit", "mmengine.runner.checkpoint.load_url"),
    ],
)
def test_a_failed_download_names_the_remedy(model, fetcher, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(fetcher, Mock(side_effect=OSError("no network")))
    message = refusal("train", model, "--data", shapes, "--out", tmp_path)
    assert "no network" in message and "--scratch" in message


def test_a_stock_model_trains_at_any_size(shapes, tmp_path):
    command = ["train", "rtmdet-tiny-implicit", "--data", shapes, "--out", tmp_path, "--scratch"]
    assert result(*command, "--size", 70, "--epochs", 1)["validation"]["images"] == 16


@pytest.mark.parametrize("given, planned", [({}, 125), ({"train_cfg__max_epochs": 2}, 2)])
def test_only_the_default_length_grows_for_a_small_set(given, planned, shapes):
    cfg = config("yolor/yolor-tiny_coco", **given)
    use_data(cfg, shapes)
    assert cfg.train_cfg.max_epochs == planned and "default_length" not in cfg


def test_a_users_own_config_py_is_not_overwritten(shapes, tmp_path):
    (tmp_path / "config.py").write_text("mine = 1")
    assert "overwritten" in refusal("train", "yolor-tiny", "--data", shapes, "--out", tmp_path)
    assert (tmp_path / "config.py").read_text() == "mine = 1"


def test_a_stock_model_trains_in_our_config(shapes, tmp_path):
    cfg = config("yolor/yolor-tiny_coco", optim_wrapper__dtype="float32")
    cfg.model = Config.fromstring(
        "_base_ = 'mmdet::_base_/models/retinanet_r50_fpn.py'", ".py"
    ).model
    cfg.merge_from_dict({"model.backbone.depth": 18, "model.neck.in_channels": [64, 128, 256, 512]})
    cfg.merge_from_dict({"model.neck.out_channels": 16, "model.bbox_head.in_channels": 16})
    cfg.model.bbox_head.feat_channels = 16
    cfg.dump(tmp_path / "retina.py")
    command = ["train", tmp_path / "retina.py", "--data", shapes, "--out", tmp_path / "run"]
    result(*command, "--scratch", "--size", 64, "--epochs", 2)
    history = read_checkpoint(tmp_path / "run/last.pth")["message_hub"]["runtime_info"]["history"]
    (_, first), (_, second) = history["train/loss"]
    assert second < first


def test_a_run_that_counts_steps_reports_steps(shapes, tmp_path):
    cfg = config("yolor/yolor-tiny_coco")
    cfg.train_cfg = dict(type="IterBasedTrainLoop", max_iters=3, val_interval=3)
    cfg.default_length = cfg.default_hooks.schedule = None
    cfg.dump(tmp_path / "steps.py")
    run = ["--data", shapes, "--out", tmp_path / "run", "--size", 64]
    status, out, err = mmunified("train", tmp_path / "steps.py", *run)
    assert status == 0, err
    assert "Training for 3 steps" in err and "step 3/3  validation" in err
    assert "Best at step 3 of 3" in out


def test_a_model_whose_checkpoint_would_be_refused_is_not_trained(shapes, tmp_path):
    distilled = Path(mmdet.__file__).with_name(".mim") / "configs/ld"
    config = distilled / "ld_r18-gflv1-r101_fpn_1x_coco.py"
    assert "would refuse" in refusal("train", config, "--data", shapes, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
