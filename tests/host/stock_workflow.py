"""Takes config.py in the current folder through mmdet's own scripts and inference calls."""

import json
import runpy
import sys
from pathlib import Path

import mmdet
from mmdet.apis import DetInferencer, inference_detector, init_detector


def run_tool(name, *arguments):
    sys.argv = [str(Path(mmdet.__file__).parent / ".mim" / "tools" / name), "config.py", *arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")


with_tta = "--tta" in sys.argv
run_tool("train.py")
run_tool("train.py", "--resume", "--cfg-options", "train_cfg.max_epochs=2")
run_tool("test.py", "run/epoch_2.pth", "--show-dir", "shown", "--out", "tested.pkl")
if with_tta:
    run_tool("test.py", "run/epoch_2.pth", "--tta", "--out", "augmented.pkl")

model = init_detector("config.py", "run/epoch_2.pth", device="cpu")
inferencer = DetInferencer(weights="run/epoch_2.pth", device="cpu", show_progress=False)
report = {
    "inference_detector": inference_detector(model, "0.png").pred_instances.scores.tolist(),
    "inferencer": inferencer("0.png", out_dir="inferred")["predictions"][0]["scores"],
    "imported_mmunified": "mmunified" in sys.modules,
}
Path("report.json").write_text(json.dumps(report))
