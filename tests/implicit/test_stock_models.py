"""Implicit knowledge in mmdet's own detectors."""

import copy
import json
import statistics

import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.registry import MODELS
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from torch.testing import assert_close

import mmunified
from commands import mim
from implicit import stock
from mmunified.data.synthetic import write_shapes
from mmunified.deploy.stored import StoredModel
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.runner import quiet_runner
from mmunified.host.safe_config import config_text
from mmunified.workflows.own_data import use_data
from mmunified.workflows.settings import components
from mmunified.workflows.train import train
from models import config, sample

FPN = dict(type="FPN", in_channels=[4, 8], out_channels=4, num_outs=3)
RETINA = dict(type="RetinaHead", num_classes=2, in_channels=4, feat_channels=4)


@pytest.fixture(autouse=True)
def scope():
    init_default_scope("mmdet")
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder, dict(train=32, val=4), size=96)
    return folder


def values(model):
    return {name: g.value().detach().clone() for name, g in stock.knowledge_in(model).items()}


@pytest.mark.parametrize("name", stock.NAMES)
def test_one_step_moves_g_and_does_not_decay_it(name):
    cfg = stock.small_config(name)
    model = stock.model_of(cfg)
    model.init_weights()
    wrapper, before = build_optim_wrapper(model, cfg.optim_wrapper), values(model)
    decay = {p: g["weight_decay"] for g in wrapper.param_groups for p in g["params"]}
    assert {decay[g.model.prior] for g in stock.knowledge_in(model).values()} == {0}
    assert decay[next(model.backbone.parameters())] > 0

    labelled = sample(64, 96, [[8, 8, 50, 44], [60, 20, 90, 60]], [0, 2])
    batch = dict(inputs=list(stock.images()), data_samples=[labelled, sample(64, 96)])
    losses = model.train_step(batch, wrapper)
    assert losses["loss"].isfinite()
    moved = {key.rpartition(".")[0] for key, g in values(model).items() if not g.equal(before[key])}
    assert moved == {key.rpartition(".")[0] for key in before}  # some level of every layer


@pytest.mark.parametrize(
    "name, operator, modelling",
    [
        ("retinanet", "add", "vector"),
        ("fcos", "concatenate", "network"),
        ("atss", "multiply", "factorisation"),
        ("rtmdet-tiny", "concatenate", "sparse"),
        ("faster-rcnn", "add", "non_negative"),
        ("cascade", "multiply", "network"),
    ],
)
def test_stock_weights_give_stock_outputs(name, operator, modelling):
    start = dict(std=0, modelling=modelling)
    cfg = stock.small_config(name, align=dict(start, operator=operator), refine=start)
    plain, wrapped = stock.as_if_trained(stock.model_of(stock.unwrapped(cfg))), stock.model_of(cfg)
    wrapped.init_weights()
    missing, unexpected = wrapped.load_state_dict(plain.state_dict(), strict=False)
    assert missing and all(".implicit." in key for key in missing) and not unexpected
    wrapped.eval()
    assert_close(stock.raw_outputs(wrapped), stock.raw_outputs(plain), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["retinanet", "rtmdet-tiny", "faster-rcnn"])
def test_stock_initialisation_runs_and_spares_g(name):
    network = dict(modelling="network")
    cfg = stock.small_config(name, align=dict(network, operator="concatenate"), refine=network)
    cfg.model.init_cfg = dict(type="Constant", layer="Linear", val=1)
    plain, wrapped = stock.model_of(stock.unwrapped(cfg)), stock.model_of(cfg)
    wrapped.load_state_dict(plain.state_dict(), strict=False)
    start = copy.deepcopy(wrapped.state_dict())
    for model in (plain, wrapped):
        torch.manual_seed(1)
        model.init_weights()
    assert_close(wrapped.state_dict(), {**start, **plain.state_dict()}, atol=0, rtol=0)


def test_each_level_has_its_own_g_before_the_scale_and_exp():
    head = stock.as_if_trained(stock.model_of(stock.small_config("fcos"))).bbox_head
    maps = [torch.randn(1, stock.WIDTH, 3, 3) for _ in range(5)]
    with pytest.raises(RuntimeError):  # An interrupted pass must not shift the levels.
        head([*maps[:2], torch.randn(1, 7, 3, 3)])
    outputs = head(maps)
    for level, x in enumerate(maps):
        expected = []
        for name in ("conv_cls", "conv_reg", "conv_centerness"):
            tower = head.reg_convs if name == "conv_reg" else head.cls_convs
            g = head.implicit[name][level].value()[:, None, None]
            expected.append(getattr(head, name).forward(tower[0](x)) * g)  # forward skips hooks
        expected[1] = head.scales[level](expected[1]).exp()
        assert_close([output[level] for output in outputs], expected)


def test_a_copy_uses_its_own_g():
    model = stock.as_if_trained(stock.model_of(stock.small_config("retinanet")))
    expected, copied = stock.raw_outputs(model), copy.deepcopy(model)
    stock.as_if_trained(model)
    assert_close(stock.raw_outputs(copied), expected)


@pytest.mark.parametrize("operator", ["add", "multiply", "concatenate"])
def test_neck_aligns_each_level(operator):
    neck = stock.as_if_trained(
        MODELS.build(dict(type="ImplicitNeck", wraps=FPN, align=dict(operator=operator)))
    )
    maps = [torch.randn(1, 4, 8, 8), torch.randn(1, 8, 4, 4)]
    knowledge = stock.knowledge_in(neck).values()
    for level, (x, g, y) in enumerate(zip(neck.forward(maps), knowledge, neck(maps), strict=True)):
        expected = g(x)
        if operator == "concatenate":
            expected = torch.einsum("oc,nchw->nohw", neck.implicit[level].projection, expected)
        assert_close(y, expected)


def test_neck_of_several_parts():
    last = dict(type="ImplicitNeck", wraps=dict(type="BFP", in_channels=4, num_levels=3))
    with pytest.raises(UserError, match="wrap the last"):
        MODELS.build(dict(last, wraps=[FPN, last["wraps"]]))
    with pytest.raises(UserError, match="level_channels"):
        MODELS.build([FPN, last])
    neck = MODELS.build([FPN, dict(last, level_channels=[4] * 3)])
    assert len(neck([torch.randn(1, 4, 8, 8), torch.randn(1, 8, 4, 4)])) == 3
    assert len(stock.knowledge_in(neck)) == 3


def test_mistakes_name_the_remedy():
    neck = MODELS.build(dict(type="ImplicitNeck", wraps=FPN, level_channels=[4, 4]))
    with pytest.raises(UserError, match=r"level_channels=\[4, 4, 4\]"):
        neck([torch.randn(1, 4, 8, 8), torch.randn(1, 8, 4, 4)])
    for settings, message in [
        (dict(wraps=RETINA, refine=dict(operator="concatenate")), "cannot concatenate"),
        (dict(wraps=RETINA, refined_layers=["cls"]), "'retina_cls'"),
        (dict(wraps=dict(type="DETRHead", num_classes=2)), "neither"),
    ]:
        with pytest.raises(UserError, match=message):
            MODELS.build(dict(type="ImplicitHead", **settings))


def test_the_class_count_follows_the_data(shapes, monkeypatch):
    monkeypatch.setenv("MMUNIFIED_DATA", str(shapes))
    assert config("implicit/rtmdet-tiny-implicit_custom").model.bbox_head.num_classes == 3
    cfg = stock.small_config("faster-rcnn")
    use_data(cfg, shapes, classes=["circle", "square"])
    head = stock.model_of(cfg).roi_head.bbox_head
    assert head.fc_cls.out_features == len(head.implicit.fc_cls[0].value()) == 3


def test_stock_checkpoint_loads_by_every_route(shapes, tmp_path):
    cfg = stock.small_config("retinanet", align=dict(std=0), refine=dict(std=0))
    use_data(cfg, shapes)
    cfg.merge_from_dict({"test_dataloader.dataset.pipeline.1.scale": (96, 96)})
    plain = stock.as_if_trained(stock.model_of(stock.unwrapped(cfg)))
    path = str(stock.save(stock.unwrapped(cfg), plain, tmp_path / "stock.pth"))
    image = str(shapes / "val" / "0001.jpg")
    found = [
        inference_detector(init_detector(one, path, device="cpu"), image).pred_instances
        for one in (stock.unwrapped(cfg), cfg)
    ]
    assert len(found[0]) and found[0].scores.equal(found[1].scores)

    cfg.update(load_from=path, work_dir=str(tmp_path))
    for hooks in ([], [dict(type="FineTuneHook")]):
        cfg.custom_hooks = hooks
        with quiet_runner(cfg) as runner:
            runner.load_or_resume()
        runner.model.eval()
        assert_close(stock.raw_outputs(runner.model), stock.raw_outputs(plain))


def short_run(name, size=96):
    """A config that learns within a minute on a CPU."""
    cfg = stock.narrow(config(f"implicit/{name}-implicit_coco"), width=64)
    for part in components(cfg):
        for key in {"scale", "img_scale", "crop_size", "size"} & set(part):
            part[key] = (size * 2,) * 2 if part[key] == (1280, 1280) else (size, size)
    cfg.train_dataloader.batch_size = 4
    cfg.optim_wrapper.clip_grad = dict(max_norm=10)
    cfg.optim_wrapper.optimizer.lr = min(cfg.optim_wrapper.optimizer.lr, 0.01)
    cfg.auto_scale_lr = None  # The rate above is already for this batch size.
    cfg.param_scheduler[0].end = 10
    if name == "faster-rcnn":
        cfg.model.train_cfg.rpn_proposal.update(nms_pre=100)
    return cfg


@pytest.mark.slow
@pytest.mark.parametrize("name", stock.NAMES)
def test_training_lowers_the_loss_and_moves_g(name, shapes, tmp_path):
    cfg = short_run(name)
    for part in components(cfg.model):
        for key in {"align", "refine"} & set(part):
            part[key]["std"] = 0
    (tmp_path / "short.py").write_text(config_text(cfg))
    result = train(tmp_path / "short.py", shapes, tmp_path / "run", epochs=10)

    last = tmp_path / "run" / "last.pth"
    history = read_checkpoint(last)["message_hub"]["runtime_info"]["history"]
    losses = [loss for _, loss in history["train/loss"]]
    assert statistics.fmean(losses[-2:]) < 0.9 * max(losses[:2])
    distances = {}
    for key, g in stock.knowledge_in(StoredModel.read(last).build()).items():
        distances.setdefault(key.rpartition(".")[0], []).append((g.value() - g.neutral).abs().max())
    assert all(max(levels) > 1e-6 for levels in distances.values()), distances
    assert mmunified.load(result["checkpoint"])(shapes / "val" / "0001.jpg", score=0)["detections"]


@pytest.mark.slow
def test_mim_trains_the_custom_config(shapes, tmp_path):
    (tmp_path / "custom.py").write_text(
        "_base_ = 'mmunified::implicit/rtmdet-tiny-implicit_custom.py'\n"
        "model = dict(backbone=dict(init_cfg=None))\n"
        "train_cfg = dict(max_epochs=1, val_interval=1)\n"
        "train_dataloader = dict(batch_size=1, dataset=dict(indices=2))\n"
        "val_dataloader = dict(dataset=dict(indices=1))\n"
    )
    mim("train", "mmdet", tmp_path / "custom.py", "--work-dir", tmp_path, data=shapes)
    state = read_checkpoint(tmp_path / "epoch_1.pth")["state_dict"]
    assert state["bbox_head.implicit.rtm_cls.2.model.prior"].shape == (3,)
    (log,) = tmp_path.glob("*/vis_data/scalars.json")
    assert any("bbox_mAP" in key for key in json.loads(log.read_text().splitlines()[-1]))


def test_none_leaves_the_stock_part():
    neck = MODELS.build(dict(type="ImplicitNeck", wraps=FPN, align=None))
    head = MODELS.build(dict(type="ImplicitHead", wraps=RETINA, refine=None))
    assert neck.state_dict().keys() == MODELS.build(FPN).state_dict().keys()
    assert head.state_dict().keys() == MODELS.build(RETINA).state_dict().keys()
