"""How a job's time and memory grow when it is ten times as large."""

import resource
import time
from collections.abc import Callable

from benchmarks.sides import own_process

# Given a size, makes its inputs and returns the work to be timed. It must be picklable: a
# module's function, or a `functools.partial` of one.
Job = Callable[[int], Callable[[], object]]

HEADER = ["Job", "Usual size", "Seconds", "Peak MB", "Ten times", "Seconds", "Peak MB"]


def row(name: str, job: Job, usual: int, unit: str) -> list[str]:
    """The table row of `job`, run at `usual` and at ten times that many `unit`."""
    cells = [name]
    for size in (usual, 10 * usual):
        seconds, megabytes = measure(job, size)
        cells += [f"{size:,} {unit}", f"{seconds:.2f}", f"{megabytes:,.0f}"]
    return cells


def measure(job: Job, size: int) -> tuple[float, float]:
    """The work's seconds, and the peak resident MB of a process that does nothing else."""
    with own_process() as pool:
        return pool.submit(_run, job, size).result()


def _run(job: Job, size: int) -> tuple[float, float]:
    work = job(size)
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
