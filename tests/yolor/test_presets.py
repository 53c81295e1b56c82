import pytest

from mmunified.workflows.settings import components
from models import config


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
