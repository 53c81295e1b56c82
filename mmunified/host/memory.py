"""PyTorch caches a GPU's memory, and leaves a CPU's to the C library."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's numbers for them
_GIBIBYTE = 2**30


def keep_freed_memory() -> None:
    """Has glibc reuse a step's memory for the next, from now on and in the whole process.

    It would hand the activations back to the system, which then zeroes them again page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting in (_TRIM_THRESHOLD, _MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, _GIBIBYTE)
