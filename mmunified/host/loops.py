"""Lets MMEngine's training loops start at any step, without loading the batches before it.

The epoch loop can only start an epoch, and the step loop loads and discards every earlier batch.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice, repeat
from typing import Any

from mmengine.runner import EpochBasedTrainLoop, Runner


class _RemainingBatches:
    """Stands in for a loader's batch sampler, and has its length and attributes."""

    def __init__(self, batches: Any, remaining: Callable[[], Iterator]) -> None:
        self._batches, self._remaining = batches, remaining

    def __iter__(self) -> Iterator:
        return self._remaining()

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


def index_sampler(runner: Runner) -> Any:
    return runner.train_dataloader.batch_sampler.sampler


def _endless(batches: Any, first: int) -> Iterator[list]:
    """A step loop's batches from step ``first``. A batch sampler may know a shorter way there."""
    sampler = batches.sampler
    if hasattr(batches, "from_step"):
        return batches.from_step(first)
    if hasattr(sampler, "_indices_of_rank"):  # An InfiniteSampler, from which workers have drawn.
        sampler.indices = sampler._indices_of_rank()
    for bucket in getattr(batches, "_aspect_ratio_buckets", ()):  # They hold some of those draws.
        bucket.clear()

    def one_pass(number: int) -> Iterable[list]:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(number)
        return batches

    return islice(chain.from_iterable(map(one_pass, count())), first, None)


def start_anywhere(
    runner: Runner, done_in_epoch: Callable[[], int], prepare: Callable[[int, list], Iterable]
) -> None:
    """Call it before the loop's first epoch.

    Args:
        done_in_epoch: How many steps of the current epoch have been taken.
        prepare: Gives what the loader is to iterate over, for a step and its batch's indices.
    """
    loop, loader = runner.train_loop, runner.train_dataloader
    batches, by_epoch = loader.batch_sampler, isinstance(loop, EpochBasedTrainLoop)

    def remaining() -> Iterator:
        rest = islice(batches, done_in_epoch(), None) if by_epoch else _endless(batches, loop.iter)
        return map(prepare, count(loop.iter), rest)

    # A DataLoader refuses a new sampler, and its persistent workers would keep the old one.
    vars(loader).update(batch_sampler=_RemainingBatches(batches, remaining), _iterator=None)
    if by_epoch:
        run_iter = loop.run_iter
        loop.run_iter = lambda _, data_batch: run_iter(done_in_epoch(), data_batch)
    else:
        loop.dataloader_iterator = chain(repeat(None, loop.iter), loader)
        runner.logger.addFilter(lambda record: "Advance dataloader" not in record.getMessage())


def recount_steps(runner: Runner, checkpoint: dict, done_key: str) -> None:
    """Keeps a checkpoint's place in its run, if an epoch now has another number of steps.

    The runner would go on from the old step's number, and so leave the schedule early or overrun
    it. ``done_key`` names the steps taken in the epoch, in the checkpoint's message hub.
    """
    info = checkpoint.get("message_hub", {}).get("runtime_info", {})
    if "max_iters" not in info or not isinstance(runner.train_loop, EpochBasedTrainLoop):
        return
    old, new = info["max_iters"] // info["max_epochs"], len(runner.train_dataloader)
    if old == new:
        return
    before_epoch = checkpoint["meta"]["epoch"] * new
    step = max(1, before_epoch + info.get(done_key, 0) * new // old)  # Step 0 marks a new run.
    checkpoint["meta"]["iter"], info[done_key] = step, step - before_epoch
    states = checkpoint.get("param_schedulers", ())
    for scheduler, state in zip(runner.param_schedulers or (), states, strict=False):
        if not scheduler.by_epoch and scheduler.end != state["end"]:  # converted from epochs
            own_step = max(-1, min(step, scheduler.end - 1) - scheduler.begin)
            rates = {"base_values": state["base_values"]}
            state.update(scheduler.state_dict() | rates, _global_step=step, last_step=own_step)
    runner.logger.warning(
        f"An epoch had {old} steps and now has {new}: going on from the same place in the "
        "schedule, with the run's own learning rate"
    )
