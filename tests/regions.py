"""Small Fast R-CNN and MultiPath models for tests."""

import torch
from mmengine.structures import InstanceData

from models import build, sample

LITE = "multipath/multipath-lite_coco"
EXTRACTOR, HEAD = "roi_head__bbox_roi_extractor", "roi_head__bbox_head"


def small(name=LITE, **overrides):
    """A seeded model of three classes, whose scores and boxes vary from proposal to proposal."""
    settings = {"backbone__model_name": "resnet10t", "backbone__init_cfg": None}
    model = build(name, **{**settings, f"{HEAD}__num_classes": 3, **overrides})
    torch.nn.init.normal_(model.roi_head.bbox_head.fc_cls.weight, std=0.5)
    return model.eval()


def with_proposals(height, width, proposals, *truth):
    one = sample(height, width, *truth)
    one.proposals = InstanceData(bboxes=torch.as_tensor(proposals).float().reshape(-1, 4))
    return one


def picture(height=96, width=128, seed=0):
    coarse = torch.rand(1, 3, 12, 16, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
