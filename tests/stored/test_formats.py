"""A small checkpoint and export of each released format, with what they found when saved."""

import json
from pathlib import Path

import pytest

import mmunified

HERE = Path(__file__).parent
CHECKPOINTS = [pytest.param(path, marks=pytest.mark.legacy) for path in sorted(HERE.glob("*.pth"))]


@pytest.mark.parametrize(
    "checkpoint", [*CHECKPOINTS, *sorted(HERE.glob("*.onnx"))], ids=lambda path: path.name
)
def test_it_still_predicts_the_same(checkpoint):
    wanted = json.loads(checkpoint.with_suffix(".json").read_text())
    found = mmunified.load(checkpoint, "cpu")(HERE / "shapes.jpg")["detections"][: len(wanted)]
    assert wanted
    for one, other in zip(found, wanted, strict=True):
        assert one["label"] == other["label"]
        assert [one["score"], *one["box"]] == pytest.approx(
            [other["score"], *other["box"]], abs=0.01
        )
