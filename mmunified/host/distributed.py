"""Several ranks on a CPU. MMEngine's launcher and model wrapper both assume a GPU for each rank."""

import os
from typing import Any

import torch.distributed
from mmengine.device import get_device
from mmengine.dist import utils
from mmengine.model.wrappers import MMDistributedDataParallel
from torch import nn

_stock_launch = utils._init_dist_pytorch
_stock_wrap = MMDistributedDataParallel.__init__


def _launch(backend: str, init_backend: str = "torch", **settings: Any) -> None:
    if get_device() == "cpu":
        torch.distributed.init_process_group("gloo", **settings)
    else:
        _stock_launch(backend, init_backend, **settings)


def _wrap(self: MMDistributedDataParallel, module: nn.Module, *args: Any, **settings: Any) -> None:
    if get_device() == "cpu":
        settings["device_ids"] = None
    _stock_wrap(self, module, *args, **settings)


def join_ranks() -> bool:
    """Joins the other processes, if torchrun started several, and says whether it did."""
    several = "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if several and not utils.is_distributed():
        _launch("nccl")
    return several


utils._init_dist_pytorch = _launch
MMDistributedDataParallel.__init__ = _wrap
