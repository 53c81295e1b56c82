"""The defaults learn, on real data and on other kinds of small set."""

import pytest

from commands import result
from mmunified.engine.coco_metric import headline
from small_sets import write_letters

pytestmark = pytest.mark.slow


def validation(model, data, out, epochs):
    run = result("train", model, "--data", data, "--out", out, "--epochs", epochs)
    print(headline(run["validation"]["metrics"]))
    return run["validation"]["metrics"]


def test_demo(tmp_path):
    found = result("demo", "--out", tmp_path)
    assert found["test"]["metrics"]["coco/bbox_mAP_50"] > 0.8
    assert len(list((tmp_path / "predictions").glob("*.jpg"))) == 40


@pytest.mark.parametrize(
    "model, epochs, least",
    [("yolor-tiny", 15, 0.53), ("yolor-resnet18", 8, 0.53), ("multipath-lite", 4, 0.45)],
)
def test_bccd(model, epochs, least, shared, tmp_path):
    assert validation(model, shared / "data/bccd", tmp_path, epochs)["coco/bbox_mAP"] > least


@pytest.mark.parametrize("kind", ["one-large", "dozen-small", "mixed-sizes"])
def test_other_small_sets(kind, tmp_path):
    data = write_letters(tmp_path / "data", kind)
    assert validation("yolor-tiny", data, tmp_path / "run", 20)["coco/bbox_mAP_50"] > 0.85
