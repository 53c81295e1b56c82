"""A 3×3 convolution with a quarter of the multiplications: Lavin and Gray's F(4×4, 3×3).

Each 6×6 tile of the input is transformed, multiplied place by place with the transformed weights,
and transformed back into 4×4 outputs. It is for inference in float32, on a CPU.
"""

import torch
from torch import Tensor

_G = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # times 24
_PLACES = 36
# A band of tiles should stay in the cache between steps, and yet each band reads all the weights.
_BAND_VALUES, _LEAST_BAND_TILES = 2**20, 200
_LEAST_CHANNELS, _LEAST_TILES, _LEAST_PRODUCTS = 64, 16, 2**20


def pays(weight: Tensor, x: Tensor) -> bool:
    """Few channels do not repay the transforms, nor few tiles the reading of larger weights.

    The batch does not count, so that an image is computed alike in any.
    """
    (outputs, inputs), tiles = weight.shape[:2], _tiles(x.shape[2]) * _tiles(x.shape[3])
    fits = weight.dtype == torch.float32 and min(inputs, outputs) >= _LEAST_CHANNELS
    return fits and tiles >= _LEAST_TILES and tiles * inputs * outputs >= _LEAST_PRODUCTS


def _tiles(length: int) -> int:
    return -(-length // 4)


@torch.autocast("cpu", enabled=False)
def transformed(weight: Tensor) -> Tensor:
    """(K, C, 3, 3) to (36, C, K)."""
    g, (outputs, inputs) = weight.new_tensor(_G), weight.shape[:2]
    taps = weight.detach().permute(2, 3, 1, 0).reshape(9, -1)
    return (torch.kron(g, g) / 24**2 @ taps).view(_PLACES, inputs, outputs)


@torch.autocast("cpu", enabled=False)
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(N, C, H, W) to (N, K, H, W) by a ``transformed`` weight: stride 1, zero padding 1."""
    from mmunified.ops.winograd_kernels import gather, spread  # numba is slow to import.

    (count, inputs, height, width), outputs = x.shape, weight.shape[2]
    maps = x.detach().permute(0, 2, 3, 1).contiguous().numpy()
    offsets = (x.new_zeros(outputs) if bias is None else bias.detach()).numpy()
    result = x.new_empty(count, height, width, outputs)
    strips, across, threads = count * _tiles(height), _tiles(width), torch.get_num_threads()
    wanted = max(_BAND_VALUES // (_PLACES * max(inputs, outputs)), _LEAST_BAND_TILES)
    band = threads * -(-wanted // (threads * across))
    for first in range(0, strips, band):
        size = min(band, strips - first)
        tiles = x.new_empty(6, 6, size * across, inputs)
        spread(maps, tiles.numpy(), first, size)
        products = torch.bmm(tiles.flatten(0, 1), weight).unflatten(0, (6, 6))
        gather(result.numpy(), products.numpy(), first, size, offsets)
    return result.permute(0, 3, 1, 2)
