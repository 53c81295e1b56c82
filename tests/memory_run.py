"""At every 100th step, prints the resident megabytes and the image shapes so far.

    python tests/memory_run.py FAMILY DATA OUT [STEPS]

DATA is a folder called data, as `unit_parts.write_eight_sets` writes it.
"""

import sys
from pathlib import Path

import psutil

from families import At, small_run, train


def main(family, root, out, steps=2000):
    cfg, shapes = small_run(family, root), set()
    resize = dict(type="RandomResize", scale=[(48, 48), (112, 112)], keep_ratio=False)
    *loading, pack = cfg.train_dataloader.dataset.pipeline
    cfg.train_dataloader.dataset.pipeline = [*loading[:3], resize, pack]
    cfg.train_dataloader.batch_size, cfg.optim_wrapper.dtype = 1, "auto"
    if "roi_head" in cfg.model:
        cfg.model.train_cfg.rcnn.sampler.num, cfg.model.train_cfg.rpn_proposal.nms_pre = 8, 50
    by_epoch = "max_epochs" in cfg.train_cfg
    cfg.train_cfg.update({"max_epochs": steps // 6 + 1} if by_epoch else {"max_iters": steps + 1})
    cfg.train_cfg.val_interval = 50 if by_epoch else 300

    def measure(runner, batch):
        shapes.add(batch["inputs"][0].shape)
        if runner.iter % 100 == 0:
            print(psutil.Process().memory_info().rss >> 20, len(shapes), flush=True)

    train(cfg, out, At(measure))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], *map(int, sys.argv[4:]))
