"""Every UniT config, at a tiny size, takes a step on each of its tasks and predicts."""

import pytest
import torch
from mmdet.registry import DATASETS
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper

from mmunified.host.configs import config_root
from mmunified.unit import UniTResize
from models import config
from unit_parts import build_model, shrink

NAMES = sorted(path.stem for path in (config_root() / "unit").glob("*.py"))
QUICK = ("unit-lite_custom", "unit-detr_coco", "unit-separate_all", "unit-lite_all")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_config_trains_and_predicts(name, root, monkeypatch):
    monkeypatch.chdir(root.parent)
    monkeypatch.setenv("MMUNIFIED_DATA", str(root / "coco"))
    cfg = shrink(config(f"unit/{name}"), root)
    model = build_model(cfg)
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    train, val = (DATASETS.build(one.dataset) for one in (cfg.train_dataloader, cfg.val_dataloader))
    for task in model.tasks:
        first, other = (s.spans()[task][0] if hasattr(s, "spans") else 0 for s in (train, val))
        queries = model.tasks[task].queries.weight
        before = queries.clone()
        losses = model.train().train_step(pseudo_collate([train[first], train[first + 1]]), wrapper)
        assert losses["loss"].isfinite() and not queries.equal(before)
        with torch.no_grad():
            (found,) = model.eval().test_step(pseudo_collate([val[other]]))
        if model.tasks[task].detects:
            assert (
                0 <= found.pred_instances.bboxes.min() < found.pred_instances.bboxes.max() <= 64.01
            )
        else:
            assert found.pred_scores.argmax() == found.pred_label


@pytest.mark.parametrize(
    "name, steps, ratios, shared, idle",
    [
        ("unit_vqa", 150_000, [1], True, "skip"),
        ("unit_vg-vqa", 300_000, [1, 1], True, "skip"),
        ("unit-separate_coco-vg-vqa", 450_000, [1, 1, 1], False, "step"),
        ("unit-coco-init_all", 500_000, [0.2, 0.07, 0.26, 0.12, 0.1, 0.1, 0.1, 0.05], True, "step"),
    ],
)
def test_published_presets(name, steps, ratios, shared, idle):
    cfg = config(f"unit/{name}")
    assert (cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (steps, 10_000)
    assert list(cfg.train_dataloader.batch_sampler.ratios.values()) == ratios
    assert (cfg.model.shared_decoder, cfg.train_cfg.idle) == (shared, idle)
    assert "RandomFlip" not in str(cfg.train_dataloader.dataset.tasks.vqa.pipeline)


@pytest.mark.parametrize(
    "shape, resized",
    [
        ((480, 640), (800, 1066)),
        ((640, 427), (1199, 800)),
        ((300, 1000), (400, 1333)),
        ((1, 9000), (1, 1346)),
    ],
)
def test_resizing_rounds_the_long_side_down(shape, resized):
    image = torch.zeros(*shape, 3, dtype=torch.uint8).numpy()
    assert UniTResize(scale=(800, 1333))({"img": image})["img"].shape[:2] == resized
