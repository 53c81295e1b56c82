"""The parts of CPC's own short training loops."""

import sys
from collections.abc import Callable
from typing import Any

from mmengine.optim import OptimWrapper
from torch.utils.data import DataLoader, Dataset

from mmunified.engine.schedule import cosine, scale_rates

_WARMUP_STEPS = 50


class _Batches(Dataset):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __getitem__(self, step: int) -> Any:
        return self.make(step)


def load_batches(make: Callable[[int], Any], steps: range, workers: int = 0) -> DataLoader:
    """``make(step)`` for each step, computed ahead if there are workers."""
    # As in MMEngine's runs. Python 3.14's default copies the data, and runs the main script again.
    start = "fork" if workers and sys.platform == "linux" else None
    return DataLoader(
        _Batches(make), None, sampler=steps, num_workers=workers, multiprocessing_context=start
    )


def set_rate(wrapper: OptimWrapper, step: int, steps: int) -> None:
    """A short warm-up, and a cosine to 0."""
    warmth = min(1.0, (step + 1) / min(_WARMUP_STEPS, 1 + steps // 10))
    scale_rates(wrapper, warmth * cosine(step / steps))
