"""Trains Ultralytics' nano models and then ours on one data set, and scores all by pycocotools.

    python tools/benchmark_training.py DATA TEST.json --peer-python PEER_ENV/bin/python --out OUT

DATA has train, val and test splits, and TEST.json is the test split in COCO format. Each run is a
whole process, timed from start to exit. Our budgets follow from the better peer's time. Ultralytics
is AGPL, so it runs from an environment of its own. Use a quiet machine.
"""

import argparse
import contextlib
import json
import os
import platform
import resource
import subprocess
import sys
import time
from pathlib import Path

import matplotlib
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmunified.data import LabelledData, read_data
from mmunified.host.precision import fastest_dtype

PEERS = ("yolo26n", "yolo11n")
PEER_EPOCHS, SIZE = 40, 320
STARTUP_SECONDS = 10  # --minutes counts from after the imports

# Default settings, and a thread for every core.
PEER_TRAIN = f"""
import os, sys, torch, ultralytics
name, data, out = sys.argv[1:]
model = ultralytics.YOLO(name + ".yaml")
model.add_callback("on_train_start", lambda _: torch.set_num_threads(os.cpu_count()))
model.train(data=data, epochs={PEER_EPOCHS}, imgsz={SIZE}, device="cpu", project=out, name=name)
"""
PEER_PREDICT = f"""
import json, sys, ultralytics
weights, images, out = sys.argv[1:]
results = ultralytics.YOLO(weights).predict(images, imgsz={SIZE}, conf=0.001, device="cpu")
json.dump([
    dict(file=r.path, detections=[
        dict(label=r.names[int(label)], score=score, box=box)
        for *box, score, label in r.boxes.data.tolist()
    ]) for r in results
], open(out, "w"))
"""


def write_yolo_layout(data: LabelledData, folder: Path) -> Path:
    for split in ("train", "val", "test"):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for sample in data.split(split):
            (folder / "images" / split / sample.path.name).symlink_to(sample.path)
            rows = []
            for one in sample.instances[~sample.instances["ignore"]]:
                low, high = one["bbox"].reshape(2, 2) / [sample.width, sample.height]
                rows.append(" ".join(map(str, [one["label"], *(low + high) / 2, *(high - low)])))
            (folder / "labels" / split / f"{sample.path.stem}.txt").write_text("\n".join(rows))
    index = dict(path=str(folder), train="images/train", val="images/val", names=data.classes)
    (folder / "data.yaml").write_text(json.dumps(index))
    return folder / "data.yaml"


def timed(command: list, log: Path) -> dict:
    """Wall time and the mean number of busy cores."""

    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    env = {**os.environ, "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(log.parent)}
    start, cpu = time.monotonic(), cpu_seconds()
    with log.open("a") as file:
        subprocess.run(
            map(str, command), stdout=file, stderr=file, env=env, check=True, cwd=log.parent
        )
    seconds = time.monotonic() - start
    return {"seconds": seconds, "cores": (cpu_seconds() - cpu) / seconds}


def score(predictions: Path, annotations: Path) -> dict:
    with contextlib.redirect_stdout(sys.stderr):
        truth = COCO(annotations)
        truth.dataset.setdefault("info", {})
        images = {Path(image["file_name"]).name: image["id"] for image in truth.imgs.values()}
        categories = {category["name"]: category["id"] for category in truth.cats.values()}
        found = [
            dict(
                image_id=images[Path(entry["file"]).name],
                category_id=categories[one["label"]],
                bbox=[x1, y1, x2 - x1, y2 - y1],
                score=one["score"],
            )
            for entry in json.loads(predictions.read_text())
            for one in entry["detections"]
            for x1, y1, x2, y2 in [one["box"]]
        ]
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return dict(zip(("AP", "AP50", "AP75"), evaluation.stats.tolist(), strict=False))


def run_peer(name: str, arguments: argparse.Namespace, index: Path) -> dict:
    out, python = arguments.out, arguments.peer_python
    log, predictions = out / f"{name}.log", out / f"{name}.json"
    row = timed([python, "-c", PEER_TRAIN, name, index, out], log)
    weights, images = out / name / "weights/best.pt", index.parent / "images/test"
    timed([python, "-c", PEER_PREDICT, weights, images, predictions], log)
    row |= {"model": f"Ultralytics {name}", "precision": "float32", "epochs": PEER_EPOCHS}
    return row | score(predictions, arguments.annotations)


def run_ours(model: str, seconds: float, arguments: argparse.Namespace, index: Path) -> dict:
    out = arguments.out / f"{model}-{seconds:.0f}s"
    command, log = [sys.executable, "-m", "_mmunified_cli"], out.with_suffix(".log")
    minutes = (seconds - STARTUP_SECONDS) / 60
    common = ["--out", out, "--device", "cpu"]
    row = timed(
        [*command, "train", model, "--data", arguments.data, "--minutes", minutes, *common], log
    )
    images = index.parent / "images/test"
    timed([*command, "predict", out / "best.pth", images, "--score", 0.001, *common], log)
    epochs = torch.load(out / "last.pth")["meta"]["epoch"]
    precision = str(fastest_dtype(torch.device("cpu"))).removeprefix("torch.")
    row |= {"model": f"{model}, {seconds:.0f} s allowed", "precision": precision, "epochs": epochs}
    return row | score(out / "predictions.json", arguments.annotations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--peer-python", required=True, type=lambda text: Path(text).absolute())
    parser.add_argument("--out", required=True, type=lambda text: Path(text).absolute())
    parser.add_argument(
        "--shares", type=float, nargs="*", default=[0.2, 0.5, 1.0], help="of the peer's time"
    )
    parser.add_argument("--pretrained-minutes", type=float, default=15)
    arguments = parser.parse_args()
    index = write_yolo_layout(read_data(arguments.data), arguments.out / "data")

    # The peer would otherwise spend time trying to download a font for its plots.
    (arguments.out / "Ultralytics").mkdir()
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    (arguments.out / "Ultralytics/Arial.ttf").symlink_to(font)

    lines = [
        f"{platform.machine()}, {os.cpu_count()} cores, PyTorch {torch.__version__}\n",
        "| Model | Precision | Epochs | Seconds | Busy cores | AP | AP50 | AP75 |",
        "|---|---|---|---|---|---|---|---|",
    ]

    def record(row: dict) -> dict:
        line = "| {model} | {precision} | {epochs} | {seconds:.0f} | {cores:.1f} "
        lines.append((line + "| {AP:.3f} | {AP50:.3f} | {AP75:.3f} |").format(**row))
        (arguments.out / "table.md").write_text("\n".join(lines) + "\n")
        return row

    better = max(
        (record(run_peer(name, arguments, index)) for name in PEERS), key=lambda r: r["AP"]
    )
    for share in arguments.shares:
        record(run_ours("yolor-tiny", share * better["seconds"], arguments, index))
    if arguments.pretrained_minutes:
        record(run_ours("yolor-resnet18", 60 * arguments.pretrained_minutes, arguments, index))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
