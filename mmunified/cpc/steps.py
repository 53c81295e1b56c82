"""Training in which everything follows from the step's number, so that nothing else is saved."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch.utils.data import DataLoader, Dataset

_WARMUP_STEPS = 50


class _Batches(Dataset):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __getitem__(self, step: int) -> Any:
        return self.make(step)


def load_batches(make: Callable[[int], Any], steps: range, workers: int = 0) -> DataLoader:
    """``make(step)`` for each step, computed ahead if there are workers."""
    return DataLoader(_Batches(make), batch_size=None, sampler=steps, num_workers=workers)


def set_rate(wrapper: OptimWrapper, step: int, steps: int) -> None:
    """A short warm-up, and a cosine to 0."""
    warmth = min(1.0, (step + 1) / min(_WARMUP_STEPS, 1 + steps // 10))
    for group in wrapper.optimizer.param_groups:
        full = group.setdefault("initial_lr", group["lr"])
        group["lr"] = full * warmth * (1 + math.cos(math.pi * step / steps)) / 2


def seed_torch(*keys: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


@HOOKS.register_module()
class SeededStepsHook(Hook):
    """Each rank draws its own augmentation, and a resumed run draws what the whole one would."""

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        seed_torch(runner.seed, runner.iter, runner.rank)


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """What follows draws the same numbers as if this had not run."""
    state = np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(state)
