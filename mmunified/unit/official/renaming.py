"""What both importers share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from mmdet.datasets import CocoDataset
from torch import Tensor

from mmunified.unit.published import COCO_IDS

State = dict[str, Tensor]
COCO_CLASSES = list(CocoDataset.METAINFO["classes"])
COCO_ROWS = [*COCO_IDS, 91]  # Both have a row for each category id, and then no-object.
BOX_LAYERS = {"0": "reg_ffn.layers.0.0", "1": "reg_ffn.layers.1", "2": "fc_reg"}


@dataclass
class ImportedUniT:
    """Weights under our names.

    Args:
        recipe: The name of the config that they fit, once ``model`` is merged into its model.
        tasks: Published tasks to put in place of its own, if they are not detection alone.
    """

    recipe: str
    model: dict
    state_dict: State
    tasks: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)


def renamed(state: Mapping[str, Tensor], rules: Mapping[str, str | None]) -> State:
    """Applies each pattern in turn to each key. A pattern that maps to None drops the tensor."""
    result = {}
    for key, value in state.items():
        for pattern, new in rules.items():
            if new is not None:
                key = re.sub(pattern, new, key)
            elif re.search(pattern, key):
                break
        else:
            result[key] = value.float() if value.is_floating_point() else value
    return result


def keep_rows(state: State, layer: str, rows: list[int]) -> None:
    for key in {f"{layer}.weight", f"{layer}.bias"} & state.keys():
        state[key] = state[key][rows]


def count(state: State, prefix: str) -> int:
    """The number of layers called ``prefix.N``."""
    return len(
        {key.removeprefix(f"{prefix}.").split(".")[0] for key in state if key.startswith(prefix)}
    )


def resnet_depth(state: State) -> int:
    return {6: 50, 23: 101, 36: 152}[count(state, "backbone.layer3")]


def stack_settings(state: State, prefix: str) -> dict[str, int]:
    """The sizes of an encoder or a decoder."""
    hidden, width = state[f"{prefix}.layers.0.expand.weight"].shape
    return {"width": width, "layers": count(state, f"{prefix}.layers"), "hidden": hidden}
