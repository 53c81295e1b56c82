"""RoI extractors. Levels run from fine to coarse. RoIs are (R, 5), and results (R, C, P, P)."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import BaseRoIExtractor
from mmdet.registry import MODELS
from mmdet.utils import ConfigType, OptConfigType, OptMultiConfig
from torch import Tensor, nn

from mmunified.errors import UserError
from mmunified.ops.roi_pool import RoIMaxPool

MODELS.register_module(module=RoIMaxPool)

_WIDEST_WITH_SKIPS = 4  # A region of this many times the proposal reads only the coarsest level.
_SMALLEST_NORM = 1e-5  # A region outside the image pools to zeros.


@MODELS.register_module()
class FastRCNNRoIExtractor(BaseRoIExtractor):
    """Pools each proposal from the coarsest level.

    Args:
        featmap_strides: Of the levels that the detector has.
        out_channels: The coarsest level's width.
        roi_layer: By default 7×7 max pooling with Fast R-CNN's rounding. It may also be mmcv's
            ``RoIAlign`` or ``RoIPool``.
    """

    def __init__(
        self,
        featmap_strides: Sequence[int],
        out_channels: int,
        roi_layer: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        layer = {"type": RoIMaxPool.__name__, "output_size": 7, **(roi_layer or {})}
        super().__init__(layer, out_channels, list(featmap_strides), init_cfg)

    @property
    def head_settings(self) -> dict[str, Any]:
        """Those of the box head that follow from this extractor."""
        return {
            "in_channels": self.out_channels,
            "roi_feat_size": self.roi_layers[0].output_size[0],
        }

    def build_roi_layers(self, layer_cfg: ConfigType, featmap_strides: list[int]) -> nn.ModuleList:
        ours = {"type": RoIMaxPool} if layer_cfg["type"] == RoIMaxPool.__name__ else {}
        return super().build_roi_layers({**layer_cfg, **ours}, featmap_strides)

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        return self._pool(feats, rois, -1, roi_scale_factor or 1)

    def _pool(self, feats: Sequence[Tensor], rois: Tensor, level: int, region: float) -> Tensor:
        layer, x = self.roi_layers[level], feats[level]
        rois = rois.float() if region == 1 else self.roi_rescale(rois.float(), region)
        if isinstance(layer, RoIMaxPool):
            return layer(x, rois)
        # mmcv's kernels take RoIs in the features' type, and half precision cannot hold them.
        return layer(x.float().contiguous(), rois).to(x.dtype)


@MODELS.register_module()
class MultiPathRoIExtractor(FastRCNNRoIExtractor):
    """Foveal regions with skip pooling. The towers' outputs are concatenated along the channels.

    A tower enlarges the proposal, pools it from some levels, gives each pooled block unit length,
    concatenates them from coarse to fine, rescales, and reduces them with a 1×1 convolution. Each
    region and level is pooled once, however many towers read it.

    Args:
        featmap_strides: Of the levels to read, which are the detector's first.
        in_channels: The width of each level, or of all.
        out_channels: The width of each tower.
        regions: Each classification tower's region, as a multiple of the proposal.
        skip: True is the published wiring: the proposal itself reads all levels, regions from 4
            only the coarsest, and those between all but the finest. False reads only the coarsest.
            A list says how many of the coarsest levels each tower reads.
        regression_region: Adds a last tower, for the regressor alone, which reads all levels
            unless ``skip`` is False.
        rescale: What the normalised blocks are multiplied by.
        level_gains: In place of normalising and rescaling, a constant factor for each level. The
            reductions then start as the identity on the coarsest level.
    """

    def __init__(
        self,
        featmap_strides: Sequence[int],
        in_channels: int | Sequence[int],
        out_channels: int,
        regions: Sequence[float] = (1, 1.5, 2, 4),
        skip: bool | Sequence[int] = True,
        regression_region: float | None = None,
        rescale: float = 1000,
        level_gains: Sequence[float] | None = None,
        roi_layer: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(featmap_strides, out_channels, roi_layer, init_cfg)
        count = self.num_inputs
        widths = [in_channels] * count if isinstance(in_channels, int) else list(in_channels)
        depths = _depths(regions, skip, count)
        if len(widths) != count or len(level_gains or widths) != count:
            raise UserError(f"in_channels and level_gains need a value for each of {count} strides")
        self.has_regression_tower = regression_region is not None
        wiring = list(zip(regions, depths, strict=True))
        if regression_region is not None:
            wiring.append((regression_region, count if skip else 1))
        # For each tower, the region and level of each block that it reads.
        self.towers = [[(region, -1 - n) for n in range(depth)] for region, depth in wiring]
        self.rescale, self.level_gains = rescale, level_gains
        self.reductions: Any = nn.ModuleList(
            nn.Conv2d(sum(widths[level] for _, level in tower), out_channels, 1)
            for tower in self.towers
        )
        if level_gains:
            reduction: Any
            for reduction in self.reductions:
                nn.init.dirac_(reduction.weight)
                nn.init.zeros_(reduction.bias)

    @property
    def head_settings(self) -> dict[str, Any]:
        return super().head_settings | {
            "in_channels": self.out_channels * len(self.towers),
            "num_towers": len(self.towers),
            "regression_tower": self.has_regression_tower,
        }

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        feats = [x.contiguous(memory_format=torch.channels_last) for x in feats]
        blocks = {
            (region, level): self._block(feats, rois, level, region * (roi_scale_factor or 1))
            for region, level in dict.fromkeys(key for tower in self.towers for key in tower)
        }
        inputs = (torch.cat([blocks[key] for key in tower], 1) for tower in self.towers)
        return torch.cat([layer(x) for layer, x in zip(self.reductions, inputs, strict=True)], 1)

    def _block(self, feats: Sequence[Tensor], rois: Tensor, level: int, region: float) -> Tensor:
        pooled = self._pool(feats, rois, level, region)
        if self.level_gains:
            return pooled * self.level_gains[level]
        length = torch.linalg.vector_norm(pooled, dim=(1, 2, 3), keepdim=True).float()
        gain = (length > _SMALLEST_NORM) * self.rescale / length.clamp(_SMALLEST_NORM)
        # float16 cannot hold every gain.
        return pooled * (gain if pooled.dtype == torch.float16 else gain.to(pooled.dtype))


def _depths(regions: Sequence[float], skip: bool | Sequence[int], levels: int) -> list[int]:
    """How many of the coarsest levels each region reads."""
    if isinstance(skip, bool):
        return [
            1 if not skip or region >= _WIDEST_WITH_SKIPS else max(1, levels - (region > 1))
            for region in regions
        ]
    if len(skip) != len(regions) or not all(1 <= depth <= levels for depth in skip):
        raise UserError(f"skip needs a number from 1 to {levels} for each of regions={regions}")
    return list(skip)
