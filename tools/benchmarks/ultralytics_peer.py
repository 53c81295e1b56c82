"""Ultralytics at its default settings. It is AGPL, so it runs from an environment of its own."""

import os
import shutil
from pathlib import Path

import matplotlib
from benchmarks.materials import Materials

MODEL = "yolo26n"
_OPENING = f"""
import json, os, sys, torch, ultralytics
model = ultralytics.YOLO("{MODEL}.yaml")
"""
# It would use one thread fewer than there are cores.
TRAIN = f"""{_OPENING}
data, size, epochs, out = sys.argv[1:]
model.add_callback("on_train_start", lambda _: torch.set_num_threads(os.cpu_count()))
model.train(data=data, imgsz=int(size), epochs=int(epochs), project=out, name="run", exist_ok=True)
"""
PREDICT = f"""{_OPENING}
weights, size, out, *images = sys.argv[1:]
trained = ultralytics.YOLO(weights)
json.dump([
    dict(detections=[
        dict(label=result.names[int(label)], score=score, box=box)
        for *box, score, label in result.boxes.data.tolist()
    ])
    for image in images for result in trained.predict(image, imgsz=int(size), conf=0.001)
], open(out, "w"))
"""
# Loads a round of training images for each line that it reads.
SERVE_MOSAICS = f"""{_OPENING}
import cv2, itertools
data, size, count = sys.argv[1:]

def serve(trainer):
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    dataset = trainer.train_loader.dataset
    indices = itertools.cycle(range(len(dataset)))
    for line in sys.stdin:
        for index in itertools.islice(indices, int(count)):
            dataset[index]
        print("\\ndone", flush=True)
    os._exit(0)

model.add_callback("on_train_start", serve)
model.train(data=data, imgsz=int(size), device="cpu", plots=False)
"""


def start(given: Materials, program: str, *arguments: object) -> dict:
    """The arguments of ``subprocess`` that run one of the programs above."""
    home = given.out / "ultralytics"
    (home / "Ultralytics").mkdir(parents=True, exist_ok=True)
    # It would otherwise spend time trying to download a font for its plots.
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    shutil.copy(font, home / "Ultralytics/Arial.ttf")
    return {
        "args": [given.peer_python, "-c", program, *map(str, arguments)],
        "env": {**os.environ, "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(home)},
        "cwd": home,
    }
