"""Prints the resident megabytes at every 100th of 2,000 steps of a family, at many sizes."""

import json
import sys
from pathlib import Path

import psutil

from families import At, small_run, train

STEPS = 2000


def main(family, root, out):
    cfg, megabytes, shapes = small_run(family, root), [], set()
    resize = dict(type="RandomResize", scale=[(48, 48), (144, 144)], keep_ratio=False)
    *loading, pack = cfg.train_dataloader.dataset.pipeline
    cfg.train_dataloader.dataset.pipeline = [*loading[:3], resize, pack]
    cfg.optim_wrapper.dtype = "auto"
    by_epoch = "max_epochs" in cfg.train_cfg
    cfg.train_cfg.update({"max_epochs": STEPS // 3 + 1} if by_epoch else {"max_iters": STEPS + 1})
    cfg.train_cfg.val_interval = 30 if by_epoch else 90

    def measure(runner, batch):
        shapes.add(tuple(max(image.shape[axis] for image in batch["inputs"]) for axis in (1, 2)))
        if runner.iter % 100 == 0:
            megabytes.append(psutil.Process().memory_info().rss >> 20)

    train(cfg, out, At(measure))
    print(json.dumps({"megabytes": megabytes, "shapes": len(shapes)}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
