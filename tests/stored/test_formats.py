"""A small checkpoint of each released format, with what it found in one image when it was saved."""

import json
from pathlib import Path

import pytest

import mmunified

HERE = Path(__file__).parent


@pytest.mark.legacy
@pytest.mark.parametrize("checkpoint", sorted(HERE.glob("*.pth")), ids=lambda path: path.stem)
def test_it_still_predicts_the_same(checkpoint):
    wanted = json.loads(checkpoint.with_suffix(".json").read_text())
    found = mmunified.load(checkpoint, "cpu")(HERE / "shapes.jpg")["detections"][: len(wanted)]
    assert wanted
    for one, other in zip(found, wanted, strict=True):
        assert one["label"] == other["label"]
        assert [one["score"], *one["box"]] == pytest.approx(
            [other["score"], *other["box"]], abs=0.01
        )
