"""Finds which of our architectures a set of official tensors belongs to, and renames them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from mmunified.errors import UserError, listing
from mmunified.yolor.backbone import YOLORBackbone
from mmunified.yolor.head import YOLORHead
from mmunified.yolor.neck import YOLORNeck
from mmunified.yolor.official.main_layout import MainLayout
from mmunified.yolor.official.paper_layout import HEAD, paper_prefixes
from mmunified.yolor.priors import FIRST_CLASS
from mmunified.yolor.variants import VARIANTS

STEP_COUNTER = "num_batches_tracked"


@dataclass(frozen=True)
class Architecture:
    """All that the shapes of the weights tell.

    Attributes:
        variant: A key of ``VARIANTS``.
        implicit: Whether the head has the released models' vectors: YOLOR, and not YOLOv4.
        outputs: A·(5+K), the channels of each level's prediction.
    """

    variant: str
    implicit: bool
    outputs: int

    @property
    def name(self) -> str:
        return f"{'yolor' if self.implicit else 'yolov4'}-{self.variant}"

    @property
    def levels(self) -> int:
        return len(VARIANTS[self.variant].output_widths)

    @property
    def form(self) -> str:
        """The branch whose files hold this architecture."""
        return "paper" if VARIANTS[self.variant].paper_branch else "main"

    @cached_property
    def skeleton(self) -> nn.Module:
        """The network's names and shapes, without values. One anchor stands in for all."""
        knowledge: dict | None = {} if self.implicit else None
        with torch.device("meta"):
            neck = YOLORNeck(self.variant)
            anchors = (((1, 1),),) * self.levels
            classes = self.outputs - FIRST_CLASS
            head = YOLORHead(classes, neck.out_channels, anchors, knowledge, knowledge)
            backbone = YOLORBackbone(self.variant)
        return nn.ModuleDict({"backbone": backbone, "neck": neck, "bbox_head": head})

    @cached_property
    def tensors(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Our key and the official shape of each official key."""
        if self.form == "paper":
            prefixes = paper_prefixes(VARIANTS[self.variant])
        else:
            prefixes = MainLayout(self.skeleton).prefixes
        return {
            _renamed(key, prefixes): (
                key,
                (1, *t.shape, 1, 1) if key.endswith("prior") else t.shape,
            )
            for key, t in self.skeleton.state_dict().items()
            if not key.endswith((STEP_COUNTER, "anchors"))
        }

    def differences(self, tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
        """The official keys that do not fit, by what is wrong with them."""
        expected = self.tensors
        return {
            "missing": [key for key in expected if key not in tensors],
            "unexpected": [key for key in tensors if key not in expected],
            "of another shape": [
                f"{key} is {list(tensors[key].shape)} and not {list(shape)}"
                for key, (_, shape) in expected.items()
                if key in tensors and tensors[key].shape != shape
            ],
        }

    def state_dict(self, tensors: Mapping[str, Tensor], anchors: Tensor) -> dict[str, Tensor]:
        """Our model's whole state, in float32."""
        state = self.skeleton.state_dict()
        state.update({key: torch.tensor(0) for key in state if key.endswith(STEP_COUNTER)})
        for official, (key, _) in self.tensors.items():
            state[key] = tensors[official].detach().float().reshape(state[key].shape)
        state["bbox_head.anchors"] = anchors
        return state


def identify(tensors: Mapping[str, Tensor], path: Path) -> Architecture:
    """The architecture that has exactly these tensors, which were read from ``path``."""
    unknown = f"{path} has an unknown architecture"
    biases = [key for key in tensors if key.endswith((".Conv2d.bias", f"{HEAD}.m.0.bias"))]
    if not biases or tensors[biases[-1]].numel() <= FIRST_CLASS:
        raise UserError(
            f"{unknown}: no YOLOR head is among its tensors ({listing(list(tensors), 3)}). Give a "
            "file that the main or paper branch of YOLOR saved."
        )
    outputs = tensors[biases[-1]].numel()
    implicit = any(key.endswith(".implicit") for key in tensors)
    misfits = {}
    for name, variant in VARIANTS.items():
        if variant.paper_branch == biases[-1].startswith(HEAD):
            candidate = Architecture(name, implicit, outputs)
            misfits[candidate] = sum(map(len, candidate.differences(tensors).values()))
            if not misfits[candidate]:
                return candidate
    nearest = min(misfits, key=misfits.__getitem__)
    causes = [
        f"{len(keys)} {fault} ({listing(keys, 2)})"
        for fault, keys in nearest.differences(tensors).items()
        if keys
    ]
    raise UserError(
        f"{unknown}. Against the nearest, {nearest.name}, its tensors are: {'; '.join(causes)}. "
        f"Give unfused weights of one of {', '.join(one.variant for one in misfits)}."
    )


def _renamed(key: str, prefixes: Mapping[str, str]) -> str:
    """``key`` with its longest known prefix replaced."""
    parts = key.split(".")
    starts = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    prefix = next(start for start in starts if start in prefixes)
    return prefixes[prefix] + key.removeprefix(prefix)
