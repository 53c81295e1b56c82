"""PyTorch caches a GPU's memory, and leaves a CPU's to the C library."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's numbers for them
_GIBIBYTE, _MOST_BEFORE_2_35 = 2**30, 2**25


def keep_freed_memory() -> None:
    """Has glibc reuse a step's memory for the next, from now on and in the whole process.

    It would hand the activations back to the system, which then zeroes them again page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Either setting stops glibc adapting the other, so it is both or none.
        if mallopt(_MMAP_THRESHOLD, _GIBIBYTE) or mallopt(_MMAP_THRESHOLD, _MOST_BEFORE_2_35):
            mallopt(_TRIM_THRESHOLD, _GIBIBYTE)
