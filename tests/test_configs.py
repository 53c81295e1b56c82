"""Every YOLOR config builds, takes a training step and predicts."""

import pytest
import torch
from mmdet.registry import DATASETS, MODELS
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope

from mmunified.host.configs import config_root
from mmunified.workflows.own_data import use_data
from mmunified.workflows.settings import components, set_size
from models import config

NAMES = sorted(path.stem for path in (config_root() / "yolor").glob("*.py"))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if "tiny" in n else pytest.mark.slow) for n in NAMES]
)
def test_config_trains_and_predicts(name, shapes, monkeypatch):
    init_default_scope("mmdet")
    monkeypatch.setenv("MMUNIFIED_DATA", str(shapes))
    cfg = config(f"yolor/{name}", model__test_cfg__score_thr=0)
    use_data(cfg)
    set_size(cfg, 128)
    model = MODELS.build(cfg.model)
    train, test = (DATASETS.build(c.dataset) for c in (cfg.train_dataloader, cfg.test_dataloader))
    first = next(model.backbone.parameters())
    before = first.clone()
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    assert model.train_step(pseudo_collate([train[index] for index in range(3)]), wrapper)[
        "loss"
    ].isfinite()
    assert not torch.equal(first, before)
    with torch.no_grad():
        boxes = model.eval().test_step(pseudo_collate([test[0]]))[0].pred_instances.bboxes
    assert len(boxes) and boxes.min() >= 0 and boxes.max() <= 96.001


@pytest.mark.parametrize(
    "name, size, gains, geometry",
    [
        ("yolor-csp_coco", 640, (0.05, 0.7, 0.3), (4, 0.1, 0.9, 0)),
        ("yolor-d6_coco", 1280, (0.05, 1.0, 0.5), (4, 0.5, 0.5, 0)),
        ("yolor-p6_finetune_coco", 1280, (0.05, 1.0, 0.5), (9, 0.5, 0.8, 0.2)),
    ],
)
def test_published_presets(name, size, gains, geometry):
    cfg = config(f"yolor/{name}")
    loss, mosaic = cfg.model.bbox_head.loss, cfg.train_dataloader.dataset
    assert (loss.box, loss.obj, loss.cls) == gains
    assert (mosaic.tiles, mosaic.translate, mosaic.scale, mosaic.mixup) == geometry
    assert {part["size"] for part in components(cfg) if "size" in part} == {size}
