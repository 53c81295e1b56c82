"""Small models and batches for tests."""

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from mmunified.host.configs import config_root


def config(name, **overrides):
    """A shipped config, such as "yolor/yolor-tiny_coco". In overrides, `__` stands for a dot."""
    cfg = Config.fromfile(config_root() / f"{name}.py", format_python_code=False)
    cfg.merge_from_dict({key.replace("__", "."): value for key, value in overrides.items()})
    return cfg


def build(name, **overrides):
    """The seeded model of a shipped config. Overrides are relative to `model`."""
    init_default_scope("mmdet")
    torch.manual_seed(0)
    return MODELS.build(config(name, **{f"model__{k}": v for k, v in overrides.items()}).model)


def instances(boxes, labels):
    return InstanceData(
        bboxes=torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4),
        labels=torch.as_tensor(labels, dtype=torch.long),
    )


def sample(height, width, boxes=(), labels=()):
    shape = (height, width)
    meta = dict(img_shape=shape, ori_shape=shape, pad_shape=shape, scale_factor=(1.0, 1.0))
    return DetDataSample(metainfo=meta, gt_instances=instances(boxes, labels))


def random_boxes(generator, count, height, width):
    """(count, 4) corners inside the image, from a few pixels to most of it."""
    limits = torch.tensor([width, height])
    sides = limits * 0.9 * torch.rand(count, 2, generator=generator).square() + 2
    low = (limits - sides) * torch.rand(count, 2, generator=generator)
    return torch.cat([low, low + sides], dim=1)
