"""Training in which every draw follows from the seed and the step, so that none need be saved."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.host.loops import index_sampler, recount_steps, start_anywhere
from mmunified.host.runner import is_resuming, is_training

# In the message hub, which checkpoints hold.
DONE_IN_EPOCH_KEY, _ORDER_KEY = "steps_done_in_epoch", "sampler_seed"
_LOADING, _COMPUTING = 1, 2


def seed_all(*keys: int) -> None:
    """Seeds Python, NumPy and PyTorch, unrelatedly to any other ``keys``."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # not in a loader's worker
        torch.cuda.manual_seed(seed)


@dataclass(frozen=True)
class _SeededBatch:
    """Indices that seed whichever process loads them, as it begins to."""

    indices: list
    keys: tuple[int, ...]

    def __iter__(self) -> Iterator:
        seed_all(*self.keys)
        return iter(self.indices)


@HOOKS.register_module()
class SeededStepsHook(Hook):
    """Makes a run resumable at any step, with any number of loader workers.

    A step's batch, its augmentation and the model's own draws follow from the seed, the rank and
    the step's number. On a CPU a resumed run therefore ends exactly as an unbroken one.
    """

    priority = "HIGHEST"  # before other hooks draw

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if is_training(runner) and is_resuming(runner):
            recount_steps(runner, checkpoint, DONE_IN_EPOCH_KEY)

    def before_train(self, runner: Runner) -> None:
        hub, sampler = runner.message_hub, index_sampler(runner)
        if hasattr(sampler, "seed"):  # It was built before the checkpoint was read.
            sampler.seed = hub.get_info(_ORDER_KEY, sampler.seed)
            hub.update_info(_ORDER_KEY, sampler.seed)
        hub.update_info(DONE_IN_EPOCH_KEY, hub.get_info(DONE_IN_EPOCH_KEY, 0))

        def seeded(step: int, indices: list) -> _SeededBatch:
            return _SeededBatch(indices, (runner.seed, step, runner.rank, _LOADING))

        start_anywhere(runner, lambda: hub.get_info(DONE_IN_EPOCH_KEY), seeded)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        seed_all(runner.seed, runner.iter, runner.rank, _COMPUTING)

    def after_train_iter(self, runner: Runner, batch_idx: int, **batch: Any) -> None:
        runner.message_hub.update_info(DONE_IN_EPOCH_KEY, batch_idx + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        runner.message_hub.update_info(DONE_IN_EPOCH_KEY, 0)
