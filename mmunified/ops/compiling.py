"""How our numba kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba


def compiler(**options: Any) -> Callable[[Callable], Any]:
    """A decorator for kernels that release the GIL, and are cached wherever a folder allows it."""

    def compile_kernel(function: Callable) -> Any:
        try:
            return numba.njit(function, nogil=True, cache=True, **options)
        except RuntimeError:  # Neither the package nor the home can be written, as in a container.
            return numba.njit(function, nogil=True, **options)

    return compile_kernel
