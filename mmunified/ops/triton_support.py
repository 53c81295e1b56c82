"""Whether our Triton kernels can be used. PyTorch's and torchvision's own stand in for them."""

import warnings
from functools import cache

import torch
from mmengine.utils import digit_version


@cache
def has_triton(device: torch.device) -> bool:
    """They are written for the Triton of PyTorch 2.11, which supports GPUs from Ampere on."""
    if device.type != "cuda" or not torch.version.cuda:
        return False
    is_recent = digit_version(torch.__version__) >= digit_version("2.11")
    if not is_recent or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # This needs a C compiler and Python.h.
    except Exception as error:
        warnings.warn(f"Slower kernels are used, as Triton fails: {error}", stacklevel=1)
        return False
    return True
