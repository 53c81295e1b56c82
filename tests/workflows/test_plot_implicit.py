import pytest
import torch
from PIL import Image

from implicit import stock
from mmunified.errors import UserError
from mmunified.workflows.plot_implicit import plot_implicit
from models import config

CLASSES = ["circle", "square", "triangle"]


def checkpoint(cfg, folder):
    model = stock.as_if_trained(stock.model_of(cfg))
    return model, stock.save(cfg, model, folder / "model.pth")


def yolor(**head):
    return config("yolor/yolor-tiny_coco", model__bbox_head=dict(num_classes=3, **head))


def test_yolor_values_sit_under_their_anchor_and_output(tmp_path):
    model, path = checkpoint(yolor(), tmp_path)
    result = plot_implicit(path, tmp_path / "plots")
    assert Image.open(tmp_path / "plots" / "implicit.png").width > 800
    box, classes = result["refinement"].values()
    g = model.bbox_head.predictors[1].refine.value().tolist()
    row = box["rows"].index("stride 16, 72×146")
    assert box["values"][row][box["columns"].index("h")] == g[2 * 8 + 3]
    assert classes["values"][row][classes["columns"].index("square")] == g[2 * 8 + 6]
    assert [len(vector) for vector in result["alignment"].values()] == [64, 128, 192]


def test_two_stage_detector(tmp_path):
    model, path = checkpoint(stock.small_config("faster-rcnn"), tmp_path)
    result = plot_implicit(path, tmp_path / "figure.svg")
    tables = result["refinement"]
    assert tables["rpn_head.rpn_reg"]["rows"][1] == "stride 4, 32×32"
    assert tables["roi_head.bbox_head.fc_cls"]["columns"] == [*CLASSES, "background"]
    boxes = tables["roi_head.bbox_head.fc_reg"]
    g = model.roi_head.bbox_head.implicit.fc_reg[0].value()
    assert boxes["columns"] == CLASSES and torch.tensor(boxes["values"][2]).equal(g[2::4])
    assert list(result["alignment"]) == [f"neck.implicit.{level}" for level in range(5)]


def test_anchor_free_detector(tmp_path):
    _, path = checkpoint(stock.small_config("fcos"), tmp_path)
    tables = plot_implicit(path, tmp_path)["refinement"].values()
    sides = ["left", "top", "right", "bottom"]
    assert [table["columns"] for table in tables] == [CLASSES, sides, ["centerness"]]


def test_mistakes(tmp_path):
    with pytest.raises(UserError, match="no implicit knowledge"):
        plot_implicit(checkpoint(yolor(align=None, refine=None), tmp_path)[1], tmp_path)
    with pytest.raises(UserError, match="Cannot write"):
        plot_implicit(checkpoint(yolor(refine=None), tmp_path)[1], tmp_path / "figure.doc")
