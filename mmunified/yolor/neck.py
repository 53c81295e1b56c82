"""YOLOR's neck."""

from collections.abc import Sequence

import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.utils import OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmunified.errors import UserError
from mmunified.yolor.blocks import concatenate, down, neck_block, spp_block, unit
from mmunified.yolor.variants import VariantSetting, get_variant


@MODELS.register_module()
class YOLORNeck(BaseModule):
    """SPP, a top-down and a bottom-up path, and a 3×3 unit that doubles each output's width.

    Every list runs from the finest level to the coarsest. A backbone with more levels than the
    variant has its finest ones ignored.

    Args:
        variant: Sets the number of levels, the widths and the depth.
        in_channels: The backbone's widths; by default those of the variant's own backbone.
    """

    def __init__(
        self,
        variant: VariantSetting = "csp",
        in_channels: Sequence[int] | None = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(init_cfg)
        row = get_variant(variant)
        self.out_channels = row.output_widths
        widths = [channels // 2 for channels in self.out_channels]
        in_channels = (in_channels or self.out_channels)[-len(widths) :]
        if len(in_channels) < len(widths):
            raise UserError(
                f"The neck of variant {variant!r} needs {len(widths)} levels and the backbone "
                f"gives {len(in_channels)}: set the backbone's out_indices, or another variant"
            )
        pairs = list(zip(widths, widths[1:], strict=False))  # (finer, coarser)
        self.spp = spp_block(row, in_channels[-1], widths[-1])
        self.reduce = nn.ModuleList(unit(row, coarse, fine) for fine, coarse in pairs)
        self.lateral = nn.ModuleList(
            unit(row, channels, width)
            for channels, width in zip(in_channels[:-1], widths[:-1], strict=True)
        )
        self.top_down = nn.ModuleList(neck_block(row, fine) for fine, _ in pairs)
        self.down = nn.ModuleList(down(row, fine, coarse) for fine, coarse in pairs)
        self.bottom_up = nn.ModuleList(neck_block(row, coarse) for _, coarse in pairs)
        self.expand = nn.ModuleList(unit(row, width, 2 * width, 3) for width in widths)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        maps = list(inputs[-len(self.expand) :])
        maps[-1] = self.spp(maps[-1])
        for level in reversed(range(len(maps) - 1)):
            coarse = F.interpolate(self.reduce[level](maps[level + 1]), scale_factor=2.0)
            lateral = self.lateral[level](maps[level])
            maps[level] = self.top_down[level](concatenate([lateral, coarse]))
        for level in range(len(maps) - 1):
            fine = self.down[level](maps[level])
            maps[level + 1] = self.bottom_up[level](concatenate([fine, maps[level + 1]]))
        return tuple(expand(x) for expand, x in zip(self.expand, maps, strict=True))
