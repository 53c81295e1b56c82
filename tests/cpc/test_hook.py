import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.hooks import Hook
from torch import nn

import mmunified
from commands import refusal, result
from mmunified.cpc.crops import default_grid
from mmunified.cpc.datasets import image_paths
from mmunified.cpc.pretrainer import Pretrainer
from mmunified.data.images import find_images
from mmunified.data.inspection import inspect_image
from mmunified.data.synthetic import write_shapes
from mmunified.engine.checkpoint_hook import trained_on
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.configs import config_root
from mmunified.host.runner import quiet_runner
from mmunified.workflows import run_config

HOOK = dict(type="CPCPretrainHook", max_iters=3, batch_size=2)
RETINANET = """
_base_ = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"
model = dict(
    backbone=dict(init_cfg=None),
    neck=dict(out_channels=16),
    bbox_head=dict(in_channels=16, feat_channels=16, stacked_convs=1),
)
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxes")
    write_shapes(folder, {"train": 8, "val": 2, "test": 2}, size=96)
    return folder


@pytest.fixture(scope="module")
def retinanet(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "retinanet.py"
    path.write_text(RETINANET)
    return path


class Witness(Hook):
    """Keeps the model's state from before pretraining, and from the detector's first step."""

    def before_train(self, runner):
        self.before = {key: value.clone() for key, value in runner.model.state_dict().items()}

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 0:
            self.after = {key: value.clone() for key, value in runner.model.state_dict().items()}
            self.frozen = {k for k, p in runner.model.named_parameters() if not p.requires_grad}

    def changed(self):
        return {key for key in self.before if not torch.equal(self.before[key], self.after[key])}


def run(model, data, out, hook=(), options=(), scratch=False, weights=None):
    """One epoch of two steps, with no validation pass. Returns the witness."""
    cfg, _ = run_config.new_config(
        model, data, size=96, weights=weights, scratch=scratch, batch_size=4, seed=0
    )
    cfg.train_cfg.update(max_epochs=1, val_begin=2)
    cfg.merge_from_dict(
        {"work_dir": str(out), "custom_hooks": [HOOK | dict(hook)], **dict(options)}
    )
    witness = Witness()
    with quiet_runner(cfg) as witness.runner:
        witness.runner.register_hook(witness, "HIGHEST")
        witness.runner.train()
    return witness


def log_of(out):
    return "".join(path.read_text() for path in sorted(Path(out).glob("*/*.log")))


def backbone_state(path):
    state = read_checkpoint(path)["state_dict"]
    return {key: value for key, value in state.items() if key.startswith("backbone.")}


def same(first, second):
    return all(torch.equal(value, second[key]) for key, value in first.items())


@pytest.fixture(scope="module")
def yolor(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("yolor")
    return out, run("yolor-tiny", data, out, hook=dict(save_seconds=0))


@pytest.mark.parametrize("model", ["yolor-tiny", "retinanet", "multipath-lite", "unit-lite"])
def test_detection_starts_from_the_pretrained_backbone(model, data, retinanet, yolor, tmp_path):
    if model == "yolor-tiny":
        out, witness = yolor
    else:
        model = retinanet if model == "retinanet" else model
        out, witness = tmp_path, run(model, data, tmp_path, scratch=True)
    encoder = backbone_state(out / "encoder.pth")
    backbone = {key for key in witness.before if key.startswith("backbone.")}
    assert encoder.keys() == backbone and same(encoder, witness.after)
    learned = {key for key in backbone if key.endswith(("weight", "running_var"))}
    assert learned <= witness.changed() <= backbone | {"bbox_head.anchors"}
    assert "[3/3]  loss_infonce: " in log_of(out) and not (out / "encoder_last.pth").exists()

    # The file is a model by itself, and embeds images.
    embedding = mmunified.load(out / "encoder.pth")(data / "val/0001.jpg")["embedding"]
    assert torch.tensor(embedding).std() > 0


def test_the_weight_average_starts_from_it_too(data, tmp_path):
    witness = run("yolor-tiny", data, tmp_path, options={"optim_wrapper.optimizer.lr": 0})
    averaged = read_checkpoint(tmp_path / "last.pth")["state_dict"]
    weights = {k: v for k, v in backbone_state(tmp_path / "encoder.pth").items() if v.dim() == 4}
    assert same(weights, averaged) and not same(weights, witness.before)


def test_batch_norm_statistics_are_those_of_plain_images(data, retinanet, tmp_path):
    witness = run(retinanet, data, tmp_path, hook=dict(batch_size=8))
    model, ratios = witness.runner.model, []
    model.load_state_dict(witness.after)

    def compare(layer, inputs):
        mean, variance = inputs[0].mean((0, 2, 3)), inputs[0].var((0, 2, 3))
        assert ((mean - layer.running_mean).abs() / layer.running_var.sqrt()).mean() < 0.3
        ratios.append((variance / layer.running_var).median())

    for layer in model.backbone.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_pre_hook(compare)
    dataset = witness.runner.train_dataloader.dataset
    batch = model.data_preprocessor({"inputs": [dataset[i]["inputs"] for i in range(8)]})
    model.eval().backbone(batch["inputs"])
    assert len(ratios) == 20 and 0.5 < min(ratios) <= max(ratios) < 2

    # The frozen stages held random weights: they learned, and are frozen again.
    assert "backbone.conv1.weight" in witness.changed() & witness.frozen


@pytest.mark.parametrize("route", ["init_cfg", "weights"])
def test_loaded_weights_are_the_start_and_frozen_ones_stay(route, data, retinanet, tmp_path):
    run(retinanet, data, tmp_path / "first")
    encoder = tmp_path / "first/encoder.pth"
    rule = dict(_delete_=True, type="Pretrained", checkpoint=str(encoder), prefix="backbone")
    how = {"init_cfg": dict(options={"model.backbone.init_cfg": rule})}.get(route)
    witness = run(retinanet, data, tmp_path / "second", **(how or dict(weights=encoder)))
    assert same(backbone_state(encoder), witness.before)
    assert "missing keys" not in log_of(tmp_path / "second")
    assert "unexpected key" not in log_of(tmp_path / "second")

    changed = witness.changed()
    assert "backbone.layer1.0.conv1.weight" in witness.frozen and changed.isdisjoint(witness.frozen)
    assert not any("running" in key for key in changed)  # norm_eval
    key = "backbone.layer3.0.conv1.weight"
    assert 0 < (witness.after[key] - witness.before[key]).norm() < 0.02 * witness.before[key].norm()


def test_a_wholly_frozen_backbone_is_left_alone(data, retinanet, tmp_path):
    run(retinanet, data, tmp_path)
    options, encoder = {"model.backbone.frozen_stages": 4}, tmp_path / "encoder.pth"
    assert not run(retinanet, data, tmp_path / "second", (), options, weights=encoder).changed()
    assert "loaded and frozen" in log_of(tmp_path / "second")


def test_it_never_sees_an_evaluated_image(data, tmp_path):
    extra = tmp_path / "extra"
    write_shapes(tmp_path / "more", {"train": 3}, size=40, seed=5)  # smaller than the grid
    extra.mkdir()
    for number, path in enumerate(find_images(tmp_path / "more") + find_images(data)):
        shutil.copy(path, extra / f"renamed {number}.jpg")
    (extra / "broken.jpg").write_text("no image")
    run("yolor-tiny", data, tmp_path / "run", hook=dict(unlabelled=str(extra), batch_size=11))
    wanted = find_images(data / "train") + find_images(tmp_path / "more")
    seen = trained_on(read_checkpoint(tmp_path / "run/encoder.pth"))
    assert seen == {inspect_image(path).checksum for path in wanted}


def test_the_images_of_several_tasks_are_found(data):
    boxes = dict(type="FolderDataset", source=str(data), split="train")
    tasks = dict(one=boxes, again=boxes, other=boxes | dict(split="val"))
    dataset = DATASETS.build(dict(type="MultiTaskDataset", tasks=tasks))
    dataset.tasks["text"] = Mock(__len__=lambda _: 1, get_data_info=lambda _: {"text": "no image"})
    assert image_paths(dataset) == find_images(data / "train") + find_images(data / "val")


def test_an_interrupted_pretraining_ends_the_same(yolor, data, tmp_path, monkeypatch):
    steps, step = [], Pretrainer.step

    def interrupt_once(pretrainer, model, number, batch):
        steps.append(number)
        if steps == [0, 1, 2]:
            raise KeyboardInterrupt
        return step(pretrainer, model, number, batch)

    monkeypatch.setattr(Pretrainer, "step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run("yolor-tiny", data, tmp_path, hook=dict(save_seconds=0))
    run("yolor-tiny", data, tmp_path)
    assert steps == [0, 1, 2, 2]
    for name in ("encoder.pth", "last.pth"):
        assert same(backbone_state(yolor[0] / name), backbone_state(tmp_path / name))

    # A finished one is used again, and one with other settings is kept.
    assert same(backbone_state(yolor[0] / "encoder.pth"), run("yolor-tiny", data, tmp_path).after)
    run("yolor-tiny", data, tmp_path, hook=dict(max_iters=1))
    assert steps == [0, 1, 2, 2, 0]
    (earlier,) = tmp_path.glob("before_*/encoder.pth")
    assert same(backbone_state(yolor[0] / "encoder.pth"), backbone_state(earlier))


def test_it_never_runs_over_a_resumed_detector(yolor, data, tmp_path):
    options = {"resume": True, "load_from": str(yolor[0] / "last.pth"), "train_cfg.max_epochs": 2}
    witness = run("yolor-tiny", data, tmp_path, options=options | {"train_cfg.val_begin": 3})
    assert witness.runner.iter == 4
    assert "CPC pretraining" not in log_of(tmp_path) and not (tmp_path / "encoder.pth").exists()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_it_computes_in_the_detectors_precision(dtype, data, tmp_path, monkeypatch):
    seen, encode = [], mmunified.cpc.CPC.encode
    monkeypatch.setattr(
        mmunified.cpc.CPC, "encode", lambda *given: seen.append(encode(*given)) or seen[-1]
    )
    run("yolor-tiny", data, tmp_path, dict(max_iters=1), {"optim_wrapper.dtype": dtype})
    assert seen[0].dtype == getattr(torch, dtype)


def test_minutes_pay_for_the_pretraining_too(data, tmp_path):
    path = config_root() / "unified/cpc-yolor-tiny_custom.py"
    command = ["train", path, "--data", data, "--out", tmp_path, "--size", 64]
    options = ["--cfg-options", "custom_hooks.0.batch_size=2"]
    long = "custom_hooks.0.max_iters=10000000"
    assert "raise --minutes" in refusal(*command, "--minutes", 1, *options, long)
    result(*command, "--epochs", 1, *options, "custom_hooks.0.max_iters=1")
    assert Config.fromfile(tmp_path / "config.py").custom_hooks[0].max_iters == 1
    assert read_checkpoint(tmp_path / "encoder.pth")["meta"]["iter"] == 1


@pytest.mark.parametrize(
    "hook, message",
    [
        (dict(unlabelled="absent"), "'absent' does not exist"),
        (dict(grid=dict(span=40)), "twice the patch"),
        (dict(optimizer=dict(lr=1e30)), r"not finite at step 2 of CPC.*train.\d+\.jpg"),
        (dict(batch_size=0), "batch_size"),
    ],
)
def test_mistakes_are_named(hook, message, data, tmp_path):
    with pytest.raises(UserError, match=message):
        run("yolor-tiny", data, tmp_path, hook)


def test_default_grids():
    assert [default_grid(side)["patch"] for side in (64, 240, 480, 800)] == [32, 64, 96, 96]
    assert default_grid(240, patch=48, stride=48) == dict(span=192, patch=48, stride=48)
