"""A CPC model around a copy of a detector's backbone."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from mmunified.cpc.model import CPC
from mmunified.data.transforms import loading_steps
from mmunified.errors import UserError
from mmunified.host.runner import as_list
from mmunified.host.safe_config import config_text


def backbone_of(detector: nn.Module) -> nn.Module:
    if not isinstance(getattr(detector, "backbone", None), nn.Module):
        raise UserError(
            f"CPCPretrainHook pretrains model.backbone, and {type(detector).__name__} has none: "
            "remove the hook"
        )
    return detector.get_submodule("backbone")


def loaded_keys(detector: nn.Module, checkpoint_keys: Collection[str]) -> set[str]:
    """The backbone's tensors that came from ``load_from`` or from a "Pretrained" ``init_cfg``."""
    sources = [module for module in detector.modules() if _loads_weights(module)]
    loaded = {id(tensor) for m in sources for tensor in m.state_dict(keep_vars=True).values()}
    return {
        key
        for key, tensor in backbone_of(detector).state_dict(keep_vars=True).items()
        if id(tensor) in loaded or f"backbone.{key}" in checkpoint_keys
    }


def _loads_weights(module: nn.Module) -> bool:
    rules = as_list(getattr(module, "init_cfg", None))
    return getattr(module, "from_hub", False) or any(r.get("type") == "Pretrained" for r in rules)


def preprocessor_settings(detector: Any) -> dict:
    """The detector's normalisation, without its padding and batch augmentation."""
    source = detector.data_preprocessor
    numbers = {
        name: getattr(source, name).flatten().tolist()
        for name in ("mean", "std")
        if torch.is_tensor(getattr(source, name, None))
    }
    swaps = bool(getattr(source, "_channel_conversion", False))
    return {"type": "ImgDataPreprocessor", "bgr_to_rgb": swaps, **numbers}


def build_stand_in(detector: nn.Module, loaded: Collection[str], settings: dict) -> CPC:
    """In training mode. What is frozen stays so if it is loaded, and learns if it is random."""
    backbone = backbone_of(detector)
    device = next(backbone.parameters()).device
    model = CPC(copy.deepcopy(backbone), **settings).to(device)
    model.train()  # This is where mmdet's backbones freeze their stages and statistics.
    for prefix, module in model.backbone.named_modules():
        keys = module.state_dict(prefix=f"{prefix}." if prefix else "")
        if keys and not any(key in loaded for key in keys):
            module.training = True
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad = True
    return model


def stored_config(detector: dict | None, settings: dict, size: int) -> str:
    """What makes the saved encoder a checkpoint like any other CPC model's."""
    backbone = {"type": "DetectorBackbone", "detector": detector}
    pipeline = [
        *loading_steps(),
        {"type": "Resize", "scale": (size, size), "keep_ratio": False, "interpolation": "area"},
        {"type": "PackDetInputs", "meta_keys": ("img_id", "img_path", "ori_shape", "img_shape")},
    ]
    return config_text(
        {
            "model": {"type": "CPC", "backbone": backbone, **settings},
            "test_dataloader": {"batch_size": 8, "dataset": {"pipeline": pipeline}},
            "test_evaluator": {"type": "CPCMetric"},
        }
    )
