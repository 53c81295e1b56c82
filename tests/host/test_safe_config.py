import math
from pathlib import Path

import mmdet
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mmdet.registry import MODELS
from mmengine import Config

from mmunified.errors import UserError
from mmunified.host.safe_config import check_types, config_text, parse_config

STOCK_CONFIGS = Path(mmdet.__file__).parent / ".mim" / "configs"

AWKWARD_PIECES = ["{", "}", "{{", "}}", "'", '"', "\\", "\n", "$HOME:x", "fileDirname", "_base_.a"]
texts = st.text() | st.lists(st.sampled_from(AWKWARD_PIECES)).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(texts, inner),
    max_leaves=12,
)


@pytest.mark.parametrize(
    "name",
    [
        "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
        "retinanet/retinanet_tta.py",
        "yolox/yolox_tiny_8xb8-300e_coco.py",
        "detr/detr_r50_8xb2-150e_coco.py",
        "cascade_rpn/cascade-rpn_r50-caffe_fpn_1x_coco.py",
        "fpg/retinanet_r50_fpg_crop640_50e_coco.py",
    ],
)
def test_stock_configs_read_back_from_both_texts(name):
    cfg = Config.fromfile(STOCK_CONFIGS / name)
    assert parse_config(cfg.pretty_text).to_dict() == cfg.to_dict()
    assert parse_config(config_text(cfg)).to_dict() == cfg.to_dict()


def test_pretty_texts_oddities_are_read():
    oddities = {"ranges": (-math.inf, math.inf), "by_name": {"red cell": {1: -2}}}
    assert parse_config(Config(oddities).pretty_text).to_dict() == oddities


@settings(derandomize=True, deadline=None, database=None)
@given(values)
@example(["{{fileDirname}}", "{{{$HOME:x}}}", "{{ _base_.a }}", "\\{{fileDirname}}", "'''\n"])
@example({"class": 1, "ﬁ": 2, 3: ("only",)})
def test_config_text_keeps_every_value(value):
    text = config_text({"setting": value})
    assert Config.fromstring(text, ".py").to_dict() == {"setting": value}
    assert parse_config(text).to_dict() == {"setting": value}


def test_config_text_takes_paths_and_numpy_scalars():
    text = config_text({"data": [Path("a b"), np.float32(0.5), np.str_("cat")]})
    assert text == "data = ['a b', 0.5, 'cat']\n"


@pytest.mark.parametrize("cfg", [{"a": object()}, {"a = 1; b": 2}, {"_base_": "other.py"}])
def test_config_text_refuses_what_is_not_data(cfg):
    with pytest.raises(UserError, match="cannot be"):
        config_text(cfg)


@pytest.mark.parametrize(
    "text",
    [
        "import os; os.mkdir('ran')",
        "a = __import__('os').mkdir('ran')",
        "a = dict(b=[open('ran', 'w')])",
        'a = f\'{open("ran", "w")}\'',
        "a = {**dict(b=1)}",
        "a = 9 ** 9 ** 9",
        "a = -'b'",
        "a = b'bytes, which eval() takes too'",
        "a = " + "[" * 5000,
        "_base_ = 'other.py'",
    ],
    ids=lambda text: text[:30],
)
def test_code_is_refused_and_not_run(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="not plain data"):
        parse_config(text)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "part, culprit",
    [
        (dict(type="os.getcwd"), "type"),
        (dict(type=print), "type"),
        (dict(nms=dict(type="print('ran')")), "nms.type"),
        (dict(type="ResNet", _scope_="os"), "_scope_"),
        (dict(default_scope="os"), "default_scope"),
        (dict(constructor="os.getcwd"), "constructor"),
        (dict(runner_type="os.getcwd"), "runner_type"),
        (dict(type="RandomResize", resize_type="os.getcwd"), "resize_type"),
        (dict(type="EMAHook", ema_type="os.getcwd"), "ema_type"),
        (dict(collate_fn="os.getcwd"), "collate_fn"),
        (dict(type="CameraMotionCompensation", warp_mode="print('ran')"), "type"),
        (dict(type="LAD", teacher_config="other.py"), "type"),
        (dict(type="mmdet.BertModel", name="someone/model"), "type"),
        (dict(type="CocoOccludedSeparatedMetric"), "type"),
        (dict(type="WandbVisBackend"), "type"),
        (dict(type="TimmBackbone", checkpoint_path="other.pth"), "checkpoint_path"),
        (dict(type="CheckpointHook", filename_tmpl="../{}.pth"), "filename_tmpl"),
        (dict(backend_args=dict(backend="memcached", sys_path=".")), "backend_args"),
        (dict(compile=dict(options={"cpp.cxx": "program"})), "compile"),
        (dict(type="Resize", scale=(10**6, 10**6)), "scale"),
        (dict(pairs=[{"type": 0, "os.getcwd": 0}]), "pairs[0]"),
        (dict(type="CocoDataset", proposal_file="boxes.pkl"), "proposal_file"),
        (dict(pairs=[("type", "os.getcwd")]), "pairs[0]"),
    ],
)
def test_only_registered_names_pass(part, culprit):
    with pytest.raises(UserError) as refusal:
        check_types({"model": {"parts": [{}, part]}})
    assert str(refusal.value).startswith(f"config.model.parts[1].{culprit} is ")


def test_what_the_user_vouches_for_may_reach_outside():
    settings = {"val_evaluator": {"type": "FastCocoMetric", "outfile_prefix": "found"}}
    check_types(settings, [Config({"a": 1}), {"val_evaluator.outfile_prefix": "found"}])
    with pytest.raises(UserError, match="outfile_prefix is 'found'"):
        check_types(settings, {"val_evaluator.outfile_prefix": "another"})


def test_a_run_with_albus_steps_resumes_under_its_own_config():
    cfg = Config.fromfile(STOCK_CONFIGS / "albu_example/mask-rcnn_r50_fpn_albu-1x_coco.py")
    assert parse_config(config_text(cfg), vouched=cfg).to_dict() == cfg.to_dict()
    for stored, own in [("Blur", {"name": "Blur"}), ("os.getcwd", {"type": "os.getcwd"})]:
        with pytest.raises(UserError, match="not a registered name"):
            check_types({"type": stored}, own)


def test_a_trained_model_loses_its_places_and_keeps_the_rest():
    step = dict(type="LoadImageFromFile", color_type=3)
    stored = {
        "steps": [step | {"backend_args": {"backend": "petrel"}}],
        "model": dict(type="ResNet", pretrained="torchvision://resnet18", drop_path=0.1),
        "metrics": [dict(type="DumpProposals"), dict(type="CocoMetric", outfile_prefix="a")],
        "metric": dict(type="LVISMetric"),
    }
    assert parse_config(config_text(stored), only=stored).to_dict() == {
        "steps": [step],
        "model": dict(type="ResNet", drop_path=0.1),
        "metrics": [dict(type="CocoMetric")],
        "metric": dict(type="CocoMetric"),
    }


def test_a_users_own_part_keeps_its_paths(monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, "Own", type("Own", (torch.nn.Module,), {}))
    neck = dict(type="Own", table_path="table.csv")
    text = config_text(dict(model=dict(neck=neck, backbone=dict(type="ResNet", pretrained="a"))))
    assert parse_config(text, only=["model"]).model == dict(neck=neck, backbone=dict(type="ResNet"))


def test_custom_imports_are_dropped():
    imports = "custom_imports = dict(imports=['my_plugin'])\n"
    assert parse_config(imports + "a = dict(type='FPN')").to_dict() == {"a": {"type": "FPN"}}
    with pytest.raises(UserError, match="'MyNeck'.*my_plugin"):
        parse_config(imports + "a = dict(type='MyNeck')")
