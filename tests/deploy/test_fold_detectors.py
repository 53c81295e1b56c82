"""Folding whole detectors."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import mmunified
from implicit import stock
from mmunified.deploy.fold import fold
from mmunified.deploy.fold_affine import Affine
from models import build, config

pytestmark = pytest.mark.filterwarnings("error:BatchNorm was not folded")
TINY = "yolor/yolor-tiny_coco"


def left_after_folding(model):
    """Checks the raw outputs, and names the constants and BatchNorms that remain."""
    expected = stock.raw_outputs(stock.as_if_trained(model))
    assert_close(stock.raw_outputs(fold(model)), expected, atol=2e-4, rtol=1e-3)
    assert not stock.knowledge_in(model)
    kinds = Affine | nn.modules.batchnorm._BatchNorm
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


def operations(model):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((str(func), [arg.shape for arg in args if isinstance(arg, torch.Tensor)]))
            return func(*args, **(kwargs or {}))

    seen = []
    with Recorder():
        stock.raw_outputs(model)
    return seen


@pytest.mark.parametrize(
    "align, refine",
    [
        pytest.param(dict(operator="add"), dict(operator="multiply"), marks=pytest.mark.legacy),
        (dict(operator="concatenate", modelling="network"), dict(outputs="size")),
        (dict(operator="multiply", per_anchor=True), dict(operator="add", modelling="sparse")),
    ],
)
def test_folded_yolor_has_the_operations_of_its_baseline(align, refine):
    model = build(TINY, bbox_head__align=align, bbox_head__refine=refine)
    assert left_after_folding(model) == []
    baseline = fold(build(TINY, bbox_head__align=None, bbox_head__refine=None).eval())
    assert operations(model) == (expected := operations(baseline))
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    assert sum("conv" in name for name, _ in expected) == len(convolutions)
    assert not any("batch_norm" in name for name, _ in expected)
    assert all(c.weight.is_contiguous(memory_format=torch.channels_last) for c in convolutions)


def test_paper_branch_keeps_half_of_each_joint_batch_norm():
    model = build(
        TINY, variant=dict(_delete_=True, name="tiny", paper_branch=True, pooled_down=True)
    )
    left = left_after_folding(model)
    assert left and all(name.endswith("joint.bn") for name in left)
    assert all((model.get_submodule(name).scale.chunk(2)[1] == 1).all() for name in left)


@pytest.mark.parametrize("task", ["labels", "embedding"])
def test_task_heads_fold(task):
    model = stock.as_if_trained(build(f"yolor/yolor-tiny-{task}_coco"))
    images = torch.rand(2, 3, 64, 64)
    expected = model.task_heads[task](model.extract_feat(images))
    head = fold(model).task_heads[task]
    assert {type(layer) for layer in head.predictors} == {nn.Conv2d}
    assert_close(head(model.extract_feat(images)), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["resnet10t", "tf_mobilenetv3_small_minimal_100"])
def test_timm_backbones(name):
    backbone = dict(type="TimmBackbone", model_name=name)
    assert left_after_folding(build(TINY, backbone=backbone)) == []


@pytest.mark.parametrize(
    "name, operator, levels_left",
    [
        # These levels' convolutions also feed the next level, and the head pads with zeros.
        ("fcos", "add", [2, 3]),
        ("atss", "concatenate", [2, 3]),
        ("atss", "multiply", []),
        ("retinanet", "add", [3]),
        ("rtmdet-tiny", "add", [0, 1, 2]),  # between an activation and zero padding
        ("rtmdet-tiny", "multiply", []),
        ("faster-rcnn", "add", [3, 4]),  # The last level is pooled from the one before.
        ("cascade", "multiply", [3]),
    ],
)
def test_stock_detectors(name, operator, levels_left):
    model = stock.model_of(stock.small_config(name, align=dict(operator=operator)))
    assert left_after_folding(model) == [f"neck.implicit.{level}" for level in levels_left]
    assert_close(stock.raw_outputs(fold(copy.deepcopy(model))), stock.raw_outputs(model))


def test_load_folds(tmp_path):
    model = stock.as_if_trained(build(TINY, bbox_head__num_classes=3))
    path = stock.save(config(TINY, model__bbox_head__num_classes=3), model, tmp_path / "model.pth")
    loaded = mmunified.load(path, "cpu").model
    assert not any(isinstance(module, nn.BatchNorm2d) for module in loaded.modules())
    assert_close(stock.raw_outputs(loaded), stock.raw_outputs(model), atol=2e-4, rtol=1e-3)
