"""Times the sides of a comparison in turn. Each has a process, and so memory, of its own."""

import multiprocessing
import os
import re
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from torch.utils.flop_counter import FlopCounterMode


class Job(NamedTuple):
    """``work`` is timed. ``result`` is called afterwards, for the accuracy.

    ``child`` is the id of another process that does the work, if one does. ``lead_in`` is called
    before each round, and is not timed.
    """

    work: Callable[[], object]
    result: Callable[[], Any] = lambda: None
    child: int | None = None
    lead_in: Callable[[], object] = lambda: None


class Measured(NamedTuple):
    seconds: list[float]
    megabytes: float
    result: Any
    operations: int
    busy: float | None  # the share of a round in which a GPU computes


Side = Callable[[], Job]  # It must be picklable: a module's function, or a partial of one.
_job: Job  # this process's


def own_process() -> ProcessPoolExecutor:
    """A copy of a process that has only imported the package."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The usual check leaves copies without CUDA.
    multiprocessing.set_forkserver_preload(["mmunified"])
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _fork_workers)


def _fork_workers() -> None:
    """As MMEngine does."""
    multiprocessing.set_start_method("fork", force=True)


def measure(sides: Sequence[Side], rounds: int, warm_ups: int, count: bool) -> list[Measured]:
    """With ``count``, the first side's first warm-up counts its floating-point operations."""
    with ExitStack() as stack:
        pools = [stack.enter_context(own_process()) for _ in sides]
        started = (
            pool.submit(_prepare, side, warm_ups, count and pool is pools[0])
            for pool, side in zip(pools, sides, strict=True)
        )
        # On a CPU, each side needs all the cores.
        operations = [
            one.result() for one in (list if torch.cuda.is_available() else iter)(started)
        ]
        times = [[pool.submit(_time).result() for pool in pools] for _ in range(rounds)]
        return [
            Measured([row[n] for row in times], megabytes, result, operations[0], busy)
            for n, (megabytes, result, busy) in enumerate(p.submit(_finish).result() for p in pools)
        ]


def _prepare(side: Side, warm_ups: int, count: bool) -> int:
    global _job
    warnings.simplefilter("ignore")
    MMLogger.get_instance("benchmark", log_level="ERROR")
    init_default_scope("mmdet")
    torch.manual_seed(0)
    counter = FlopCounterMode(display=False)
    with redirect_stdout(None):
        _job = side()
        for number in range(warm_ups):
            with counter if count and not number else ExitStack():
                _job.work()
    _process().joinpath("clear_refs").write_text("5")  # The peak starts again from here.
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    return counter.get_total_flops()


def _process() -> Path:
    return Path("/proc", str(_job.child or os.getpid()))


def _time() -> float:
    time.sleep(0.02)  # The other side's idle threads spin for a while.
    _job.lead_in()
    start = time.perf_counter()
    with redirect_stdout(None):
        _job.work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _finish() -> tuple[float, Any, float | None]:
    global _job
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", _process().joinpath("status").read_text())
    megabytes, busy = int(kilobytes) / 2**10, None
    if torch.cuda.is_initialized() and torch.cuda.max_memory_allocated():
        megabytes, seconds = torch.cuda.max_memory_allocated() / 2**20, _time()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            _time()
        busy = sum(event.self_device_time_total for event in profile.key_averages()) / 1e6 / seconds
    with redirect_stdout(None):
        result = _job.result()
    del _job  # which stops its loader's workers
    return megabytes, result, busy
