"""Describes the installation: versions, device, and which ops are in use."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cv2
import mmcv
import mmcv._ext
import mmdet
import mmengine
import numpy
import torch
import torchvision
from mmengine.device import get_device

import mmunified
from mmunified.host.built_ops import usable_library


def info() -> dict[str, Any]:
    """`ops["source"]` is "mmcv" (compiled with it), "build-ops" or "substitutes"."""
    modules = (mmunified, torch, torchvision, mmdet, mmcv, mmengine, numpy, cv2)
    return {
        "versions": {
            "python": platform.python_version(),
            **{module.__name__: str(module.__version__) for module in modules},
            **{name: version(name) for name in ("timm", "hotcoco")},
            "cuda": torch.version.cuda,
        },
        "device": get_device(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "threads": torch.get_num_threads(),
        "ops": _ops_in_use(),
    }


def _ops_in_use() -> dict[str, Any]:
    file = Path(mmcv._ext.__file__)
    if file.suffix == ".py":
        return {"source": "substitutes", "file": str(file), "cuda": bool(torch.version.cuda)}
    return {
        "source": "build-ops" if file == usable_library() else "mmcv",
        "file": str(file),
        "cuda": mmcv._ext.get_compiling_cuda_version() != "not available",
    }
