"""What tiling costs in accuracy: test images are scored one by one, then joined into one image.

python tools/measure_tiles.py CHECKPOINT DATA
"""

import argparse
import math

import numpy as np
import torch

import mmunified
from mmunified.data import read_data
from mmunified.data.images import read_image
from mmunified.engine.coco_metric import FastCocoMetric, headline


def score(detections: list[dict], truth: list[dict], classes: tuple[str, ...]) -> str:
    found = {
        "bboxes": torch.tensor([one["box"] for one in detections]).reshape(-1, 4),
        "scores": torch.tensor([one["score"] for one in detections]),
        "labels": torch.tensor([classes.index(one["label"]) for one in detections]),
    }
    metric = FastCocoMetric(max_detections=len(detections) + len(truth))
    metric.dataset_meta = {"classes": classes}
    metric.process(None, [{"img_id": 0, "instances": truth, "pred_instances": found}])
    return headline(metric.evaluate(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data", help="labelled images of one size")
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    predictor = mmunified.load(arguments.checkpoint)
    samples = read_data(arguments.data, predictor.classes).split(arguments.split)
    side, width, height = math.isqrt(len(samples)), samples[0].width, samples[0].height
    joined = np.zeros((side * height, side * width, 3), np.uint8)
    truth: list[dict] = []
    single: list[dict] = []
    for (row, column), sample in zip(np.ndindex(side, side), samples, strict=False):
        x, y, image = column * width, row * height, read_image(sample.path)
        joined[y : y + height, x : x + width] = image
        for found, key, target in (
            (sample.instance_dicts(), "bbox", truth),
            (predictor(image, 0.01)["detections"], "box", single),
        ):
            target += [one | {key: np.add(one[key], [x, y] * 2).tolist()} for one in found]
    tile = max(width, height)
    results = {
        "one by one": single,
        "joined, --tile 0": predictor(joined, 0.01, tile=0)["detections"],
        f"joined, --tile {tile}": predictor(joined, 0.01, tile=tile)["detections"],
    }
    scores = {name: score(found, truth, predictor.classes) for name, found in results.items()}
    print(f"{side * side} images, {joined.shape[1]}x{joined.shape[0]} joined, {len(truth)} objects")
    print("\n".join(f"{name:<22}{figures}" for name, figures in scores.items()))


if __name__ == "__main__":
    main()
