"""Our networks as one would first write them: eager, channels first, from stock operations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmunified.ops.roi_pool import RoIMaxPool, pool_with_torchvision


def plain(model: Any) -> Any:
    """It computes in float32, unless the caller turns autocast on."""
    model.to(memory_format=torch.contiguous_format).test_dtype = "float32"
    model.extract_feat = partial(_features, model)
    for part in model.modules():
        if isinstance(part, RoIMaxPool):
            settings = dict(size=part.output_size[0], scale=part.spatial_scale)
            part.forward = partial(pool_with_torchvision, rounding=part.rounding, **settings)
        elif hasattr(part, "reductions"):
            part.forward = partial(_tower_by_tower, part)
    return model


def _features(model: Any, images: Tensor) -> tuple[Tensor, ...]:
    features = model.backbone(images.contiguous())
    return model.neck(features) if model.with_neck else features


def _tower_by_tower(extractor: Any, features: list[Tensor], rois: Tensor) -> Tensor:
    towers = []
    for blocks, reduction in zip(extractor.towers, extractor.reductions, strict=True):
        pooled = [extractor._block(features, rois, level, region) for region, level in blocks]
        towers.append(reduction(torch.cat(pooled, 1)))
    return torch.cat(towers, 1)
