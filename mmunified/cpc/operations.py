"""Image operations on a batch, with another strength for each image.

``x`` is (N, 3, H, W) RGB in [0, 1], and a strength is (N, 1, 1, 1). No operation mixes images, and
none reads outside its image: what it uncovers is filled with mid-grey.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

FILL = 0.5
_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_RGB = _YIQ.inverse()


def uniform(x: Tensor, low: float, high: float, shape: tuple[int, ...] = (1, 1, 1)) -> Tensor:
    """A draw for each image."""
    return x.new_empty(len(x), *shape).uniform_(low, high)


def _coordinates(x: Tensor) -> tuple[Tensor, Tensor]:
    """The pixels' centres from -1 to 1: across, (W,), and down, (H, 1)."""
    down, across = ((2 * torch.arange(n, device=x.device) + 1) / n - 1 for n in x.shape[-2:])
    return across, down[:, None]


def _sample(x: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """Each pixel takes the value at its coordinates, which broadcast to (N, 1, H, W)."""
    grid = torch.stack(torch.broadcast_tensors(across, down), dim=-1)[:, 0]
    return F.grid_sample(x - FILL, grid, align_corners=False).add_(FILL)


def shear_x(x: Tensor, slope: Tensor) -> Tensor:
    across, down = _coordinates(x)
    return _sample(x, across + slope * down, down)


def shear_y(x: Tensor, slope: Tensor) -> Tensor:
    across, down = _coordinates(x)
    return _sample(x, across, down + slope * across)


def translate_x(x: Tensor, share: Tensor) -> Tensor:
    across, down = _coordinates(x)
    return _sample(x, across - 2 * share, down)


def translate_y(x: Tensor, share: Tensor) -> Tensor:
    across, down = _coordinates(x)
    return _sample(x, across, down - 2 * share)


def rotate(x: Tensor, degrees: Tensor) -> Tensor:
    across, down = _coordinates(x)
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return _sample(x, cos * across - sin * down, sin * across + cos * down)


def zoom(x: Tensor, shares: Tensor, places: Tensor) -> Tensor:
    """Resized crops. Both are (N, 2, 1, 1): their share of each side, and place from -1 to 1."""
    across, down = _coordinates(x)
    centres = places * (1 - shares)
    return _sample(
        x, shares[:, :1] * across + centres[:, :1], shares[:, 1:] * down + centres[:, 1:]
    )


def deform(x: Tensor, knots: Tensor, slopes: Tensor) -> Tensor:
    """Shears by (N, 2, 1, 1) slopes, and displaces smoothly between (N, 2, K, K) knots."""
    across, down = _coordinates(x)
    field = 2 * F.interpolate(knots, x.shape[-2:], mode="bicubic", align_corners=True)
    return _sample(
        x,
        across + slopes[:, :1] * down + field[:, :1],
        down + slopes[:, 1:] * across + field[:, 1:],
    )


def _square(x: Tensor, centres: Tensor, share: Tensor | float) -> Tensor:
    """The (N, 1, H, W) mask of squares with (N, 2, 1, 1) centres and ``share`` of the side."""
    across, down = _coordinates(x)
    return ((across - centres[:, :1]).abs() < share) & ((down - centres[:, 1:]).abs() < share)


def cut_out(x: Tensor, share: Tensor) -> Tensor:
    return x.masked_fill(_square(x, uniform(x, -1, 1, (2, 1, 1)), share), FILL)


def jitter(x: Tensor, pixels: int) -> Tensor:
    """A random part that is ``pixels`` smaller, padded evenly back to the size."""
    side, before = x.shape[-1] - pixels, pixels // 2
    top, left = torch.randint(pixels + 1, (2, len(x)))
    parts = x.unfold(2, side, 1).unfold(3, side, 1)[torch.arange(len(x)), :, top, left]
    return F.pad(parts, (before, pixels - before) * 2, value=FILL)


def luma(x: Tensor) -> Tensor:
    """(N, 1, H, W)."""
    red, green, blue = _YIQ[0].tolist()
    return (red * x[:, :1]).add_(x[:, 1:2], alpha=green).add_(x[:, 2:], alpha=blue)


def _blend(neutral: Tensor, x: Tensor, factor: Tensor) -> Tensor:
    return torch.addcmul(neutral * (1 - factor), x, factor).clamp_(0, 1)


def brightness(x: Tensor, factor: Tensor) -> Tensor:
    return (x * factor).clamp_(0, 1)


def contrast(x: Tensor, factor: Tensor) -> Tensor:
    return _blend(luma(x.mean((2, 3), keepdim=True)), x, factor)


def saturation(x: Tensor, factor: Tensor) -> Tensor:
    return _blend(luma(x), x, factor)


def sharpness(x: Tensor, factor: Tensor) -> Tensor:
    """Blends with Pillow's smoothing, which leaves the border."""
    rows = x[..., :-2, :] + x[..., 1:-1, :] + x[..., 2:, :]
    box = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    smooth = x.clone()
    smooth[..., 1:-1, 1:-1].mul_(4).add_(box).div_(13)
    return _blend(smooth, x, factor)


def solarise(x: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(x >= threshold, 1 - x, x)


def posterise(x: Tensor, bits: Tensor) -> Tensor:
    step = 2 ** (8 - bits.floor())
    return (x * 255).round_().div_(step).floor_().mul_(step / 255)


def invert(x: Tensor) -> Tensor:
    return 1 - x


def auto_contrast(x: Tensor) -> Tensor:
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    flat = high - low < 1e-3
    return (x - low.masked_fill(flat, 0)) / (high - low).masked_fill(flat, 1)


def equalise(x: Tensor) -> Tensor:
    """Each channel's histogram, as OpenCV does it: Pillow leaves 16×16 pixels unchanged."""
    levels = (x * 255).round_().long().flatten(2)
    counts = x.new_zeros(len(x), 3, 256).scatter_add_(2, levels, x.new_ones(()).expand_as(levels))
    ranks = counts.cumsum(2).gather(2, levels).view_as(x)
    lowest = ranks.amin((2, 3), keepdim=True)
    others = levels.shape[2] - lowest
    return torch.where(others > 0, (ranks - lowest) / others, x)


def remap(x: Tensor, rises: Tensor) -> Tensor:
    """Each channel through a curve from 0 to 1, of K straight pieces with (N, 3, K) rises."""
    rises = (rises / rises.sum(2, keepdim=True))[..., None, None]
    pieces = rises.shape[2]
    curve = torch.zeros_like(x)
    for piece in range(pieces):
        curve.addcmul_((pieces * x - piece).clamp_(0, 1), rises[:, :, piece])
    return curve.clamp_(0, 1)


def distort_colour(x: Tensor, shift: Tensor, chroma: Tensor, turns: Tensor, gain: Tensor) -> Tensor:
    """Inception's brightness, saturation, hue and contrast, as one affine map in YIQ space."""
    cos, sin = chroma * (2 * math.pi * turns).cos(), chroma * (2 * math.pi * turns).sin()
    zero = torch.zeros_like(cos)
    turn = torch.cat([zero + 1, zero, zero, zero, cos, sin, zero, -sin, cos], 1).view(-1, 3, 3)
    matrix = _RGB.to(x, non_blocking=True) @ turn @ _YIQ.to(x, non_blocking=True)
    gain, pixels = gain[..., 0], x.flatten(2)
    bias = shift[..., 0] + (1 - gain) * (matrix @ pixels.mean(2, keepdim=True))
    return torch.baddbmm(bias, gain * matrix, pixels).view_as(x).clamp_(0, 1)
