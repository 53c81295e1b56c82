"""mmdet's test loop, with a `*_custom.py` config and a checkpoint of another size."""

import pytest

from commands import result
from mmunified.host.runner import quiet_runner
from models import config


def score(name, checkpoint, folder, **options):
    cfg = config(name, load_from=str(checkpoint), work_dir=str(folder), **options)
    with quiet_runner(cfg) as runner:
        return runner.test()["coco/bbox_mAP"]


def test_the_checkpoints_size_is_used_unless_another_is_given(
    trained, shapes, tmp_path, monkeypatch
):
    monkeypatch.setenv("MMUNIFIED_DATA", str(shapes))
    checkpoint, key = trained["checkpoint"], "test_dataloader.dataset.pipeline.2.size"
    found = [
        score("yolor/yolor-tiny_custom", checkpoint, tmp_path, **given)
        for given in ({}, {key: 256})
    ]
    wanted = [
        result("test", checkpoint, "--data", shapes, "--out", tmp_path, *given)["metrics"]
        for given in ([], ["--cfg-options", f"{key}=256"])
    ]
    assert found == pytest.approx([one["coco/bbox_mAP"] for one in wanted], abs=1e-4)
    assert found[0] > found[1] + 0.1
