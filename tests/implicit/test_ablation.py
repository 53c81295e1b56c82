"""Each row of the README's table builds the model that it says."""

import re

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import DictAction
from mmengine.registry import init_default_scope

from implicit.stock import knowledge_in
from mmunified.host.configs import config_root
from mmunified.workflows.zoo import list_models
from models import config

WIDTHS = (256, 512, 1024)
FEATURES, OUTPUTS = sum(WIDTHS), 3 * 255
EXPECTED = {  # by the row's first cell: operators and the number of implicit parameters
    "Baseline": ([], 0),
    "Alignment, add": (["add"], FEATURES),
    "Alignment, multiply": (["multiply"], FEATURES),
    "Alignment, multiply, per anchor": (["multiply"], 3 * FEATURES),
    "Alignment, concatenate": (["concatenate"], FEATURES),
    "Alignment, add, network": (["add"], sum(2 * c + 2 * c * c + c for c in WIDTHS)),
    "Alignment, add, factorisation": (["add"], sum(2 * c * c + 2 * c + 1 for c in WIDTHS)),
    "Refinement, add": (["add"], OUTPUTS),
    "Refinement, multiply": (["multiply"], OUTPUTS),
    "Refinement, multiply, width and height": (["multiply"], 3 * 3 * 2),
    "Alignment and refinement": (["add", "multiply"], FEATURES + OUTPUTS),
}


def row_config(row):
    readme = (config_root() / "implicit/README.md").read_text("utf-8")
    setting = re.search(rf"^\| {row} \| `(.+?)` \|", readme, re.MULTILINE)[1]
    if setting.endswith(".py"):
        return config(f"implicit/{setting.removesuffix('.py')}")
    key, value = setting.split("=")
    return config("implicit/yolov4-csp-fast_coco", **{key: DictAction._parse_iterable(value)})


@pytest.mark.parametrize("row", EXPECTED)
def test_row(row):
    init_default_scope("mmdet")
    cfg = row_config(row)
    with torch.device("meta"):
        model = MODELS.build(cfg.model)
    operators, count = EXPECTED[row]
    knowledge = knowledge_in(model).values()
    assert [g.operator for g in knowledge] == operators * 3
    assert sum(p.numel() for g in knowledge for p in g.parameters()) == count
    widened = 255 * FEATURES if operators == ["concatenate"] else 0
    assert sum(p.numel() for p in model.parameters()) == 52_908_989 + count + widened
    assert any(isinstance(module, torch.nn.Mish) for module in model.modules())


def test_the_models_are_listed():
    listed = {model["config"] for model in list_models()["models"]}
    assert {str(path) for path in config_root().glob("implicit/*-implicit_coco.py")} < listed
