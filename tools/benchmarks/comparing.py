"""A comparison with a peer, and its rows in the table."""

import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from benchmarks.sides import Job, Measured, Side, measure
from mmengine.device import get_device

from mmunified.host.precision import fastest_dtype

DEVICE = torch.device(get_device())
ON_GPU = DEVICE.type == "cuda"
PEER_DTYPE = torch.float16 if ON_GPU else torch.float32
OUR_DTYPE = fastest_dtype(DEVICE)
# Without VNNI, PyTorch multiplies int8 in a plain loop, which says nothing of the machine's rate.
_FAST_INT8 = ON_GPU or getattr(torch.cpu, "_is_vnni_supported", bool)()
RATED_DTYPES = list(dict.fromkeys([PEER_DTYPE, OUR_DTYPE, *[torch.int8] * _FAST_INT8]))
SHORT_NAMES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int8: "int8",
}
HEADER = [
    *("Work", "Beside", "Ours in", "Theirs, ms", "Ours, ms", "Ratio (range)", "Target"),
    *("At our precision", "Peak MB", "GPU busy" if ON_GPU else "Of peak rate", "Accuracy"),
]


class Ours(NamedTuple):
    side: Side
    dtype: torch.dtype | None = None
    target: float | None = None
    label: str = ""


@dataclass
class Comparison:
    """
    Attributes:
        peer: Called with a dtype if ``ours`` has one: its default, and then ours.
        accuracy: Describes the peer's result and ours.
        same_arithmetic: The sides run one network, so the peer's count of operations is ours too.
    """

    work: str
    beside: str
    peer: Callable[..., Job]
    ours: list[Ours]
    accuracy: Callable[[Any, Any], str] = lambda theirs, ours: ""
    same_arithmetic: bool = True
    rounds: int = 5
    warm_ups: int = 3 if ON_GPU else 1

    def rows(self) -> Iterator[list[str]]:
        dtype = self.ours[0].dtype
        dtypes = list(dict.fromkeys([PEER_DTYPE, dtype]))
        peers = [partial(self.peer, one) for one in dtypes] if dtype else [self.peer]
        count = bool(dtype) and self.same_arithmetic and not ON_GPU
        sides = [*peers, *(one.side for one in self.ours)]
        measured = measure(sides, self.rounds, self.warm_ups, count)
        theirs, matched = measured[0], measured[len(peers) - 1]
        for one, ours in zip(self.ours, measured[len(peers) :], strict=True):
            ratios = _ratios(theirs, ours)
            yield [
                ", ".join(filter(None, [self.work, one.label])),
                self.beside,
                SHORT_NAMES.get(one.dtype, ""),
                *(f"{1000 * np.median(side.seconds):,.0f}" for side in (theirs, ours)),
                f"**{np.median(ratios):.1f}x** ({ratios.min():.1f}–{ratios.max():.1f})",
                target(one.target, np.median(ratios)),
                f"{np.median(_ratios(matched, ours)):.1f}x" if dtype and one.dtype == dtype else "",
                f"{theirs.megabytes:,.0f} → {ours.megabytes:,.0f}",
                _use_of_device(ours, one.dtype),
                self.accuracy(theirs.result, ours.result),
            ]


def target(wanted: float | None, ratio: float) -> str:
    return f"{wanted:g}x{', missed' if ratio < wanted else ''}" if wanted else ""


def _ratios(theirs: Measured, ours: Measured) -> np.ndarray:
    return np.divide(theirs.seconds, ours.seconds)


def _use_of_device(ours: Measured, dtype: torch.dtype | None) -> str:
    if ours.operations and dtype in RATED_DTYPES:
        return f"{ours.operations / np.median(ours.seconds) / product_rate(dtype):.0%}"
    return "" if ours.busy is None else f"{ours.busy:.0%}"


@cache
def product_rate(dtype: torch.dtype) -> float:
    """Operations a second in a large matrix product, by the fastest of PyTorch's routes."""
    side = 8192 if ON_GPU else 2048
    x = torch.ones(side, side, dtype=dtype, device=DEVICE)
    routes = [lambda: (torch._int_mm if dtype == torch.int8 else torch.mm)(x, x)]
    if not ON_GPU and dtype != torch.int8:  # mm uses MKL, which is slower on AMD's processors.
        routes.append(lambda: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""))
    best = min(min(timeit.repeat(lambda r=r: r()[0, 0].item(), number=1, repeat=9)) for r in routes)
    return 2 * side**3 / best


def both(name: str, theirs: float, ours: float) -> str:
    return f"{name} {theirs:.3f} → {ours:.3f}"


def largest_gap(name: str, theirs: np.ndarray, ours: np.ndarray) -> str:
    return f"{name} within {np.abs(theirs - ours).max():.4f}"
