"""mmdet's analysis tools, on a detection config of each family."""

import re
from pathlib import Path

import numpy as np
import pytest
from mmdet.apis import DetInferencer

import mmunified
from commands import mim
from mmunified.host.configs import config_root

FAMILIES = ["yolor/yolor-tiny", "multipath/multipath-lite", "unit/unit-lite"]
FAMILIES += ["unified/yolor-multipath-tiny"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_tools_that_take_a_config(name, tmp_path):
    from mmunified.data.synthetic import write_shapes

    data, config = tmp_path / "data", config_root() / f"{name}_custom.py"
    write_shapes(data, {"train": 8, "val": 2}, size=96)

    def tool(*words):
        return mim("run", "mmdet", *words, data=data)

    assert re.search(r"Flops: [\d.]+G\s+Params: [\d.]+M", tool("get_flops", config))
    tool("browse_dataset", config, "--output-dir", tmp_path / "seen", "--not-show")
    assert len(list(tmp_path.glob("seen/*.jpg"))) == 8
    # It divides by zero unless the data has that many batches.
    counts = ["--max-iter", 1, "--num-warmup", 0, "--log-interval", 1]
    assert "batch/s" in tool("benchmark", config, "--task", "dataloader", *counts)
    assert "img/s" in tool(
        "benchmark", config, "--task", "dataset", "--dataset-type", "train", *counts
    )


@pytest.mark.slow
def test_tools_that_take_a_runs_results(trained, tmp_path):
    run, found = config_root() / trained["config"], tmp_path / "found.pkl"
    (log,) = run.parent.glob("*/vis_data/2*.json")
    plot = ["plot_curve", log, "--keys", "loss", "--out", tmp_path / "loss.png"]
    mim("run", "mmdet", "analyze_logs", *plot)
    testing = ["--checkpoint", trained["checkpoint"], "--work-dir", tmp_path, "--out", found]
    mim("test", "mmdet", run, *testing)
    mim("run", "mmdet", "confusion_matrix", run, found, tmp_path)
    assert all((tmp_path / name).stat().st_size for name in ("loss.png", "confusion_matrix.png"))


@pytest.mark.parametrize("name", ["unit", "multipath"])
def test_the_inferencer_finds_what_we_do(name, tmp_path):
    stored = Path(__file__).with_name("stored")
    checkpoint, photo = str(stored / f"format-1-{name}.pth"), str(stored / "shapes.jpg")
    inferencer = DetInferencer(weights=checkpoint, device="cpu", show_progress=False)
    (found,) = inferencer(photo, out_dir=str(tmp_path), pred_score_thr=0.1)["predictions"]
    wanted = mmunified.load(checkpoint, "cpu")(photo, score=0.001)["detections"][:3]
    np.testing.assert_allclose(found["bboxes"][:3], [one["box"] for one in wanted], atol=0.01)
    names = inferencer.visualizer.dataset_meta["classes"]
    assert [names[label] for label in found["labels"][:3]] == [one["label"] for one in wanted]
    assert (tmp_path / "vis/shapes.jpg").is_file()
