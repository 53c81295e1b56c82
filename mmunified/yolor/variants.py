"""The YOLOR architectures, one row each."""

from dataclasses import dataclass, replace
from typing import Any

from mmunified.errors import check_choice

Anchors = tuple[tuple[tuple[float, float], ...], ...]  # level, anchor, (width, height) in pixels

ANCHORS: dict[int, Anchors] = {
    3: (
        ((12, 16), (19, 36), (40, 28)),
        ((36, 75), (76, 55), (72, 146)),
        ((142, 110), (192, 243), (459, 401)),
    ),
    4: (
        ((19, 27), (44, 40), (38, 94)),
        ((96, 68), (86, 152), (180, 137)),
        ((140, 301), (303, 264), (238, 542)),
        ((436, 615), (739, 380), (925, 792)),
    ),
}


@dataclass(frozen=True)
class Variant:
    """The shape of a backbone and its neck. Level l has stride 2^l; outputs start at level 3.

    Attributes:
        stem: How level 1 is reached: "full" (a unit at full resolution, then one of stride 2),
            "reorg" (ReOrg, then a unit) or "strided" (one unit of stride 2).
        widths: Channels of levels 1 and up.
        depths: Bottlenecks in the backbone stages of levels 2 and up.
        neck_depth: Bottlenecks in each neck block.
        spp_repeats: Pairs of units after the pools of the SPP block.
        stem_bottleneck: A residual bottleneck follows the stem.
        transition: Backbone blocks end their main path with a 1×1 unit.
        pooled_down: Downsampling joins a strided convolution and a max pool (DownC).
        paper_branch: The form of the reference's "paper" branch: a joint BatchNorm over each
            block's two paths, the SPP pools in rising order, and BatchNorm eps 1e-3.
        activation: "SiLU", "Mish" or "ReLU".
    """

    stem: str
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    neck_depth: int
    spp_repeats: int = 1
    stem_bottleneck: bool = False
    transition: bool = False
    pooled_down: bool = False
    paper_branch: bool = False
    activation: str = "SiLU"

    @property
    def output_widths(self) -> tuple[int, ...]:
        """Channels of levels 3 and up."""
        return tuple(self.widths[2:])


_CSP = Variant(
    "full", (64, 128, 256, 512, 1024), (2, 8, 8, 4), 2, stem_bottleneck=True, transition=True
)
_P6 = Variant("reorg", (64, 128, 256, 384, 512, 640), (3, 7, 7, 3, 3), 3)
_W6 = replace(_P6, widths=(64, 128, 256, 512, 768, 1024))
_E6 = replace(_P6, widths=(80, 160, 320, 640, 960, 1280), pooled_down=True, paper_branch=True)

VARIANTS = {
    "tiny": Variant("strided", (16, 32, 64, 128, 192), (1, 2, 2, 1), 1),
    "csp": _CSP,
    "csp-fast": replace(_CSP, stem="reorg"),
    "csp-x": replace(
        _CSP, widths=(80, 160, 320, 640, 1280), depths=(3, 10, 10, 5), neck_depth=3, spp_repeats=2
    ),
    "p6": _P6,
    "w6": _W6,
    "p6-paper": replace(_P6, paper_branch=True),
    "w6-paper": replace(_W6, paper_branch=True),
    "e6": _E6,
    "d6": replace(_E6, depths=(3, 15, 15, 7, 7)),
}

VariantSetting = str | dict[str, Any]


def get_variant(setting: VariantSetting) -> Variant:
    """A row by name, or ``dict(name=..., field=value, ...)`` for a row with changes."""
    changes = {"name": setting} if isinstance(setting, str) else dict(setting)
    name = changes.pop("name")
    check_choice("variant", name, VARIANTS)
    return replace(VARIANTS[name], **changes)
