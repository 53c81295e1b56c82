"""YOLOR's backbone."""

from mmdet.registry import MODELS
from mmdet.utils import OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmunified.errors import check_choice
from mmunified.yolor.blocks import Bottleneck, ReOrg, backbone_block, down, unit
from mmunified.yolor.variants import Variant, VariantSetting, get_variant


def _stem(variant: Variant) -> nn.Sequential:
    check_choice("stem", variant.stem, ("full", "reorg", "strided"))
    width = variant.widths[0]
    layers: list[nn.Module]
    if variant.stem == "full":
        layers = [unit(variant, 3, 32, 3), down(variant, 32, width)]
    elif variant.stem == "reorg":
        layers = [ReOrg(), unit(variant, 12, width, 3)]
    else:
        layers = [down(variant, 3, width)]
    if variant.stem_bottleneck:
        layers.append(Bottleneck(variant, width, width // 2, residual=True))
    return nn.Sequential(*layers)


@MODELS.register_module()
class YOLORBackbone(BaseModule):
    """Maps images, (N, 3, H, W), to the features of strides 8 and up, finest first."""

    def __init__(self, variant: VariantSetting = "csp", init_cfg: OptMultiConfig = None) -> None:
        super().__init__(init_cfg)
        row = get_variant(variant)
        self.out_channels = row.output_widths
        self.stem = _stem(row)
        self.stages = nn.ModuleList(
            nn.Sequential(down(row, previous, width), backbone_block(row, width, depth))
            for previous, width, depth in zip(row.widths, row.widths[1:], row.depths, strict=False)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        x = self.stem(images)
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return tuple(features[1:])
