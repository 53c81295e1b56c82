"""Narrow versions of the shipped stock models with implicit knowledge."""

import copy

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from torch import nn

from mmunified.host.safe_config import config_text
from mmunified.implicit import ImplicitKnowledge
from mmunified.workflows.settings import components, drop_pretrained, unfreeze
from models import config, sample

NAMES = ["retinanet", "fcos", "atss", "rtmdet-tiny", "faster-rcnn"]
WIDTH = 32  # GroupNorm has 32 groups.


def narrow(cfg, width=WIDTH):
    """Shrinks the model in place, and has it start from scratch."""
    drop_pretrained(cfg)
    unfreeze(cfg)
    model = cfg.model
    if model.backbone.type == "ResNet":
        model.backbone.update(depth=18, base_channels=8, stem_channels=8)
        model.neck.in_channels = [8, 16, 32, 64]
    else:
        model.backbone.widen_factor = 0.125
        model.neck.in_channels = [32, 64, 128]
    for part in components(model):
        for key in {"in_channels", "out_channels", "feat_channels", "fc_out_channels"} & set(part):
            if isinstance(part[key], int):
                part[key] = width
        if "stacked_convs" in part:
            part["stacked_convs"] = 1
        if "num_classes" in part:
            part["num_classes"] = 3
        if "score_thr" in part:
            part["score_thr"] = 0.0
        if "max_per_img" in part:
            part["max_per_img"] = 20
    return cfg


def small_config(name, **knowledge):
    """A shipped model, or "cascade". `align` and `refine` replace its settings."""
    cfg = _cascade() if name == "cascade" else config(f"implicit/{name}-implicit_coco")
    for part in components(narrow(cfg).model):
        part.update({key: dict(value) for key, value in knowledge.items() if key in part})
    return cfg


def _cascade():
    cfg = get_config("mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py")
    cfg.model.neck.update(type="ImplicitNeck", wraps=dict(type="FPN"), align={})
    for head in cfg.model.roi_head.bbox_head:
        head.update(type="ImplicitHead", wraps=dict(type=head.type), refine={})
    return cfg


def unwrapped(cfg):
    """The stock model's config."""
    cfg = Config(copy.deepcopy(cfg.to_dict()), format_python_code=False)
    for part in components(cfg.model):
        if "wraps" in part:
            part.update(part.pop("wraps"))
            part.pop("align", None)
            part.pop("refine", None)
    return cfg


def model_of(cfg):
    init_default_scope("mmdet")
    torch.manual_seed(0)
    return revert_sync_batchnorm(MODELS.build(copy.deepcopy(cfg.model)))


def knowledge_in(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, ImplicitKnowledge)}


@torch.no_grad()
def as_if_trained(model):
    """In evaluation mode, with no BatchNorm and no g near the identity."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (module.running_var, module.weight):
                if tensor is not None:
                    tensor.uniform_(0.5, 1.5)
            for tensor in (module.running_mean, module.bias):
                if tensor is not None:
                    tensor.normal_(0, 0.2)
    for name, parameter in model.named_parameters():
        if name.endswith(("prior", "basis", "projection")):
            parameter += 0.2 * torch.randn_like(parameter)
    model.eval()
    return model


def images():
    """Of another size and count than folding's trial pass."""
    return torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def raw_outputs(model):
    batch = images().to(next(model.parameters()))
    return model(batch, [sample(64, 96), sample(64, 96)], mode="tensor")


def save(cfg, model, path, classes=("circle", "square", "triangle")):
    meta = dict(cfg=config_text(cfg), dataset_meta=dict(classes=classes))
    torch.save(dict(meta=meta, state_dict=model.state_dict()), path)
    return path
