"""Batches that each hold one task."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from mmdet.registry import DATA_SAMPLERS

from mmunified.errors import UserError, check_choice


@DATA_SAMPLERS.register_module()
class TaskBatchSampler:
    """For testing: each row of each task once, on one rank.

    Args:
        sampler: A ``DefaultSampler`` of a ``MultiTaskDataset``, for the rank and the seed.
        batch_size: Images in a batch, each with all its questions, or rows of text.
        batch_sizes: The same for the tasks that differ.
    """

    def __init__(
        self, sampler: Any, batch_size: int, batch_sizes: Mapping[str, int] | None = None
    ) -> None:
        self.sampler, self.batch_size = sampler, batch_size
        self.spans = sampler.dataset.spans()
        for name in batch_sizes or {}:
            check_choice("batch_sizes", name, list(self.spans))
        self.sizes = {name: (batch_sizes or {}).get(name, batch_size) for name in self.spans}
        self._batches: list[list[int]] | None = None

    def _own_batches(self) -> list[list[int]]:
        if self._batches is None:
            batches = []
            for name, span in self.spans.items():
                dataset, size = self.sampler.dataset.tasks[name], self.sizes[name]
                groups = getattr(dataset, "groups", list)() or [[n] for n in range(len(span))]
                for start in range(0, len(groups), size):
                    batches.append([span[n] for rows in groups[start : start + size] for n in rows])
            self._batches = batches[self.sampler.rank :: self.sampler.world_size]
        return self._batches

    def __iter__(self) -> Iterator[list]:
        return iter(self._own_batches())

    def __len__(self) -> int:
        return len(self._own_batches())


@DATA_SAMPLERS.register_module()
class TaskMixSampler(TaskBatchSampler):
    """For training: each step draws a task, the same on all ranks, and takes its next rows.

    Each set is shuffled anew when it runs out. A batch follows from the seed and the step alone,
    so a run can start at any step without loading the batches before it.

    Args:
        ratios: How often each task is drawn, on any scale. The default is 1.
    """

    def __init__(self, ratios: Mapping[str, float] | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        for name in ratios or {}:
            check_choice("ratios", name, list(self.spans))
        weights = np.array([(ratios or {}).get(name, 1) for name in self.spans], dtype=float)
        if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise UserError(f"ratios={ratios}: give numbers from 0, and at least one above it")
        self.shares = weights / weights.sum()
        one_pass = sum(-(-len(span) // self.sizes[name]) for name, span in self.spans.items())
        self.plan(one_pass)

    def plan(self, steps: int, accumulated: int = 1) -> None:
        """Sets the run's length. ``accumulated`` steps make one update, and so share a task."""
        self.steps, self.accumulated = steps, accumulated

    def __iter__(self) -> Iterator[list]:
        return self.from_step(0)

    def from_step(self, start: int) -> Iterator[list]:
        names, seed, world = list(self.spans), self.sampler.seed, self.sampler.world_size
        draws = np.random.default_rng(seed).choice(len(names), self.steps, p=self.shares)
        draws = draws[np.arange(self.steps) // self.accumulated]
        taken = np.bincount(draws[:start], minlength=len(names)).tolist()  # batches of each task

        @lru_cache(maxsize=2 * len(names))
        def order(task: int, cycle: int) -> np.ndarray:
            rng = np.random.default_rng([seed, task, cycle, 1])
            return rng.permutation(len(self.spans[names[task]]))

        for task in draws[start:].tolist():
            span, size = self.spans[names[task]], self.sizes[names[task]] * world
            places = range(taken[task] * size, (taken[task] + 1) * size)[self.sampler.rank :: world]
            taken[task] += 1
            yield [span[order(task, n // len(span))[n % len(span)]] for n in places]

    def __len__(self) -> int:
        return self.steps
