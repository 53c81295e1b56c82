"""The extractor and the integral head, each alone inside mmdet's two-stage detectors."""

import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures.mask import BitmapMasks
from mmengine.registry import init_default_scope
from torchvision.ops import box_iou

from mmunified.workflows.settings import components, drop_pretrained, unfreeze
from models import config, sample
from regions import picture


@pytest.mark.parametrize("part", ["foveal", "integral"])
@pytest.mark.parametrize("detector", ["faster", "mask", "cascade"])
def test_a_narrow_one_overfits_an_image(detector, part):
    init_default_scope("mmdet")
    cfg = config(f"multipath/{detector}-rcnn-{part}_coco")
    drop_pretrained(cfg)
    unfreeze(cfg)
    cfg.model.backbone.update(depth=18, base_channels=8, stem_channels=8)
    cfg.model.neck.in_channels = [8, 16, 32, 64]
    narrow = {256: 16, 64: 4, 1024: 32, 80: 3, 2000: 50, 1000: 50, 512: 16, 112: 28}
    for settings in components(cfg.model):
        settings.update({k: narrow.get(v, v) for k, v in settings.items() if type(v) is int})
    torch.manual_seed(0)
    model, one = MODELS.build(cfg.model), sample(64, 64, [[8, 12, 40, 52]], [2])
    image = torch.zeros(1, 3, 64, 64)
    image[..., 12:52, 8:40] = 1
    one.gt_instances.masks = BitmapMasks(image[:, 0].byte().numpy(), 64, 64)
    image += picture(64, 64) / 4
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(40):
        optimizer.zero_grad()
        model.parse_losses(model.loss(image, [one]))[0].backward()
        optimizer.step()
    assert all(parameter.grad is not None for parameter in model.parameters())  # for DDP
    with torch.no_grad():
        found = model.predict(image, [one])[0].pred_instances
    assert found.labels[0] == 2 and box_iou(found.bboxes[:1], one.gt_instances.bboxes) > 0.5
