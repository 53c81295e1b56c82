"""A test pipeline's resizing and a data preprocessor's normalising, as part of a graph.

No runtime's own resize has OpenCV's area filter or Pillow's antialiasing, so each output pixel is
a weighted sum of gathered ones. Sizes and weights are whole numbers, which every runtime agrees on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from mmdet.datasets.transforms import PackDetInputs, Resize
from torch import Tensor, nn

from mmunified.data.transforms import ResizeLongSide, ResizeWithin, ToEightBit
from mmunified.errors import UserError
from mmunified.rcnn.transforms import WithProposals
from mmunified.unit.transforms import UniTResize

Taps = tuple[Tensor, Tensor]  # Each output pixel's T source pixels, and their weights: (out, T).
Filter = Callable[[Tensor, Tensor, Tensor], Taps]  # of old side, new side, and whether both shrink

_PREPROCESSORS = ("ImgDataPreprocessor", "DetDataPreprocessor", "UniTDataPreprocessor")


def refuse(what: str, remedy: str) -> UserError:
    return UserError(f"An export cannot reproduce {what}: {remedy}")


def _over(dividend: Any, divisor: Any) -> Tensor:
    return torch.div(dividend, divisor, rounding_mode="trunc")


def _range(count: Any) -> Tensor:
    return torch.arange(count)  # Its annotations leave out a tensor.


def _half_up(dividend: Tensor, divisor: Tensor) -> Tensor:
    return _over(2 * dividend + divisor, 2 * divisor).clamp(min=1)


def _half_to_even(dividend: Tensor, divisor: Tensor) -> Tensor:
    is_half_past_even = 2 * dividend % (4 * divisor) == divisor
    return (_half_up(dividend, divisor) - is_half_past_even.long()).clamp(min=1)


def _area(old: Tensor, new: Tensor, shrinks: Tensor) -> Taps:
    """OpenCV's ``INTER_AREA``, which reads only two pixels unless both sides shrink."""
    starts = _range(new)[:, None] * old
    first = _over(starts, new)
    taps = first + _range(_over(old + new - 1, new) + (old % new > 0).long())
    overlaps = (starts + old).minimum((taps + 1) * new) - starts.maximum(taps * new)
    return taps.minimum(first + 1 + shrinks * old), overlaps


def _triangle(old: Tensor, new: Tensor, shrinks: Tensor, antialias: bool = False) -> Taps:
    """OpenCV's ``INTER_LINEAR`` or, antialiased, Pillow's. A source pixel is 2·``new`` wide."""
    radius = 2 * (old.maximum(new) if antialias else new)
    centres = (2 * _range(new)[:, None] + 1) * old
    first = _over((centres - radius + new).clamp(min=0), 2 * new)
    taps = first + _range(_over(radius + new - 1, new))
    return taps, (radius - (centres - (2 * taps + 1) * new).abs()) * (taps < old).long()


_pillow = partial(_triangle, antialias=True)


def _area_or_triangle(old: Tensor, new: Tensor, shrinks: Tensor) -> Taps:
    """Area to shrink, linear to enlarge. Slices choose, as not every runtime can branch."""
    taps, weights = _area(old, new, shrinks)
    other_taps, other_weights = _triangle(old, new, shrinks)
    skipped = 2 * shrinks, (1 - shrinks) * taps.shape[1]
    return (
        torch.cat([other_taps[:, skipped[0] :], taps[:, skipped[1] :]], dim=1),
        torch.cat([other_weights[:, skipped[0] :], weights[:, skipped[1] :]], dim=1),
    )


def _mixed(x: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
    """Resizes the second of four axes, and moves it to the end."""
    weights = weights.clamp(min=0).float()
    gathered = x.flatten(2)[:, taps.clamp(max=x.shape[1] - 1)]  # (N, out, T, the rest)
    mixed = (weights / weights.sum(1, keepdim=True))[:, None] @ gathered
    return mixed.reshape(x.shape[0], -1, *x.shape[2:]).permute(0, 2, 3, 1)


def _rounded(x: Tensor) -> Tensor:
    return (x + (0.5 + 2**-10)).floor()  # The excess keeps halves from going either way.


def _long_side(sides: Tensor, size: int) -> Tensor:
    return _half_to_even(sides * size, sides.max())


def _within(sides: Tensor, scale: Sequence[int]) -> Tensor:
    by_long = _half_up(sides * max(scale), sides.max())
    return by_long.minimum(_half_up(sides * min(scale), sides.min()))


def _as_detr(sides: Tensor, scale: Sequence[int]) -> Tensor:
    short, long, (wanted, limit) = sides.min(), sides.max(), sorted(scale)
    limited = _half_to_even(limit * short, long).clamp(max=wanted)
    return _over(limited * sides, short).clamp(max=limit + limit // 100)


def _exactly(sides: Tensor, scale: Sequence[int]) -> Tensor:
    return torch.tensor(scale[::-1])


def _rule(step: Any) -> tuple[Callable[[Tensor], Tensor], Filter]:
    """How a step turns a height and width into new ones, and its filter."""
    if type(step) is ResizeLongSide:
        return partial(_long_side, size=step.size), _area_or_triangle
    if type(step) is UniTResize and step.scale:
        return partial(_as_detr, scale=step.scale), _pillow
    filters: dict[str, Filter] = {"area": _area, "bilinear": _triangle}
    is_stock = type(step) in (Resize, ResizeWithin) and step.scale and step.backend == "cv2"
    if is_stock and step.interpolation in filters:
        size = _within if step.keep_ratio else _exactly
        return partial(size, scale=step.scale), filters[step.interpolation]
    raise refuse(
        f"the test pipeline's {type(step).__name__}",
        "it may have one ResizeLongSide, UniTResize, or OpenCV Resize (bilinear or area)",
    )


def _changing_steps(steps: Sequence[Any]) -> list[Any]:
    flat = [s.transforms.transforms if isinstance(s, WithProposals) else [s] for s in steps]
    return [s for group in flat for s in group if type(s) not in (ToEightBit, PackDetInputs)]


class Pixels(nn.Module):
    """From (N, H, W, 3) uint8 BGR to a network's input, (N, 3, h, w)."""

    def __init__(self, steps: Sequence[Any], preprocessor: Any) -> None:
        super().__init__()
        rules = [_rule(step) for step in _changing_steps(steps)]
        if len(rules) != 1:
            raise refuse(f"a test pipeline that resizes {len(rules)} times", "resize once")
        if type(preprocessor).__name__ not in _PREPROCESSORS:
            raise refuse(type(preprocessor).__name__, "use DetDataPreprocessor")
        self.new_sides, self.filter = rules[0]
        self.to_rgb = preprocessor._channel_conversion
        self.mean, self.std = getattr(preprocessor, "mean", 0), getattr(preprocessor, "std", 1)

    def resized(self, images: Tensor) -> Tensor:
        """(N, 3, h, w), within one grey level of what the pipeline gives."""
        old = as_vector(images.shape[1:3])
        new = self.new_sides(old)
        shrinks = (new <= old).long().min()
        rows, columns = (self.filter(old[axis], new[axis], shrinks) for axis in (0, 1))
        if self.filter is _pillow:  # It goes along the rows first, and rounds in between.
            narrowed = _rounded(_mixed(images.float().transpose(1, 2), *columns))
            return _rounded(_mixed(narrowed, *rows)).transpose(2, 3)
        return _rounded(_mixed(_mixed(images.float(), *rows), *columns))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Also the images' width and height, twice, (4,), before and after."""
        x = self.resized(images)
        before, after = (
            as_vector([w, h, w, h]).float() for h, w in (images.shape[1:3], x.shape[2:])
        )
        return ((x[:, [2, 1, 0]] if self.to_rgb else x) - self.mean) / self.std, before, after


def as_vector(sizes: Sequence[Any]) -> Tensor:
    """``torch.tensor`` would keep the sizes of the traced image."""
    return torch.stack([torch.zeros((), dtype=torch.long) + size for size in sizes])
