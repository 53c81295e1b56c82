"""Reads a darknet ``.cfg``: its anchors and class count, and whether it is the network we build."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmunified.data.files import read_lines
from mmunified.errors import UserError
from mmunified.yolor.official.architectures import Architecture
from mmunified.yolor.official.main_layout import Layer, MainLayout, applied, combined, joined
from mmunified.yolor.priors import FIRST_CLASS

_KEYS = {
    "convolutional": {
        "filters",
        "size",
        "stride",
        "pad",
        "groups",
        "batch_normalize",
        "activation",
    },
    "route": {"layers"},
    "shortcut": {"from", "activation"},
    "maxpool": {"size", "stride"},
    "upsample": {"stride"},
    "reorg": set(),
    "implicit_add": {"filters"},
    "implicit_mul": {"filters"},
    "shift_channels": {"from"},
    "control_channels": {"from"},
}
_OPERATORS = {"shortcut": "+", "shift_channels": "+", "control_channels": "*"}
_LONGEST_EXPRESSION = 500  # Routes of routes could double it with every section.


@dataclass
class _Section:
    kind: str
    where: str
    values: dict[str, str] = field(default_factory=dict)

    def numbers(self, key: str, kind: type = int, default: str = "") -> list[Any]:
        text = self.values.get(key, default)
        if not text:
            raise UserError(f"{self.where} lacks {key}=. Add it, in lower case.")
        try:
            return [kind(item) for item in text.rstrip(",").split(",")]
        except ValueError:
            raise UserError(f"{self.where} has {key}={text}. Use bare numbers.") from None

    def number(self, key: str, default: str = "") -> int:
        first, *others = self.numbers(key, int, default)
        if others:
            raise UserError(f"{self.where} has {key}={self.values[key]}. Set it to one number.")
        return first


def read_anchors(path: Path, architecture: Architecture) -> list[list[list[float]]]:
    """(L, A, 2) in pixels, from a file that must describe exactly ``architecture``."""
    sections = _read_sections(path)
    outputs = [section for section in sections if section.kind == "yolo"]
    remedy = "Give the .cfg that the weights were trained with."
    if len(outputs) != architecture.levels:
        raise UserError(
            f"{path} has {len(outputs)} [yolo] sections, and the weights have "
            f"{architecture.levels} levels. {remedy}"
        )
    anchors = [_masked_anchors(section) for section in outputs]
    for section, level in zip(outputs, anchors, strict=True):
        classes = section.number("classes")
        if len(level) != len(anchors[0]):
            raise UserError(f"{section.where}: every mask must have {len(anchors[0])} anchors.")
        if classes < 1 or len(level) * (FIRST_CLASS + classes) != architecture.outputs:
            raise UserError(
                f"{section.where} has classes={classes} and {len(level)} anchors, which do not "
                f"make the weights' {architecture.outputs} outputs per cell. {remedy}"
            )
    found, wanted = _layers(sections), MainLayout(architecture.skeleton).layers
    for number in sorted(found.keys() | wanted.keys()):
        if difference := _difference(found.get(number), wanted.get(number)):
            raise UserError(
                f"{sections[min(number, len(sections) - 1)].where} has {difference[0]} where "
                f"{architecture.name} has {difference[1]}. Only the anchors and classes may differ."
            )
    return anchors


def _read_sections(path: Path) -> list[_Section]:
    """The layers: all sections after ``[net]``."""
    sections: list[_Section] = []
    for number, line in read_lines(path):
        line = line.partition("#")[0].strip()
        key, equals, value = (part.strip() for part in line.partition("="))
        if line.startswith("[") and line.endswith("]"):
            sections.append(_Section(line[1:-1].strip(), f"{path}:{number}: {line}"))
        elif equals and sections:
            sections[-1].values[key] = value
        elif line and not line.startswith(";"):
            raise UserError(
                f"{path}:{number}: {line!r:.60} is neither a [section] nor a key=value within "
                "one. Give a darknet .cfg."
            )
    if not sections or sections[0].kind not in ("net", "network"):
        raise UserError(f"{path} does not start with [net]. Give a darknet .cfg.")
    return sections[1:]


def _masked_anchors(section: _Section) -> list[list[float]]:
    sides, mask = section.numbers("anchors", float), section.numbers("mask")
    if len(sides) % 2 or not all(0 < side < math.inf for side in sides):
        raise UserError(f"{section.where}: anchors must be pairs of positive width and height.")
    if not all(0 <= index < len(sides) // 2 for index in mask):
        raise UserError(f"{section.where}: mask must count its {len(sides) // 2} anchors from 0.")
    return [sides[2 * index : 2 * index + 2] for index in mask]


def _layers(sections: list[_Section]) -> dict[int, Layer]:
    """The network in the terms of ``MainLayout``."""
    # The C darknet writes the decoding's sigmoid as the last convolution's activation.
    new_coords = all(s.values.get("new_coords") == "1" for s in sections if s.kind == "yolo")
    layers: dict[int, Layer] = {}
    maps: list[str] = []
    for number, section in enumerate(sections):
        kind, x, y = section.kind, maps[-1] if maps else "image", str(number)
        _refuse_unknown(section)
        if kind == "convolutional":
            layers[number] = _convolution(section, x, new_coords)
        elif kind.startswith("implicit"):
            layers[number] = Layer(kind, "", {"filters": section.number("filters")})
        elif kind == "yolo":
            layers[number] = Layer(kind, x, {})
        elif kind == "route":
            y = joined(*_referenced(section, "layers", maps))
        elif kind in _OPERATORS:
            y = combined(x, _OPERATORS[kind], joined(*_referenced(section, "from", maps)))
        elif kind == "maxpool":
            y = applied(f"maxpool{section.number('size')}/{section.number('stride')}", x)
        elif kind == "upsample":
            y = applied(f"upsample{section.number('stride')}", x)
        else:
            y = applied(kind, x)
        maps.append(y[:_LONGEST_EXPRESSION])
    return layers


def _refuse_unknown(section: _Section) -> None:
    if section.kind == "yolo":  # The reference ignores its other keys, scale_x_y included.
        return
    if section.kind not in _KEYS:
        raise UserError(f"{section.where} is in no released model, and cannot be converted.")
    if unknown := sorted(section.values.keys() - _KEYS[section.kind]):
        raise UserError(
            f"{section.where} sets {', '.join(unknown)}, which cannot be converted. Remove it if "
            "it had no effect in training."
        )


def _referenced(section: _Section, key: str, maps: list[str]) -> list[str]:
    numbers = section.numbers(key)
    if not all(-len(maps) <= number < len(maps) for number in numbers):
        raise UserError(f"{section.where} has {key}={section.values[key]}. Name earlier layers.")
    return [maps[number] for number in numbers]


def _convolution(section: _Section, x: str, new_coords: bool) -> Layer:
    synonyms = {"swish": "silu", **({"logistic": "linear"} if new_coords else {})}
    activation = section.values.get("activation", "")
    defaults = dict(filters="", size="", stride="1", pad="0", groups="1", batch_normalize="0")
    numbers = {key: section.number(key, default) for key, default in defaults.items()}
    numbers["pad"] = int(numbers["pad"] and numbers["size"] > 1)  # a flag for half of the size
    return Layer(section.kind, x, {**numbers, "activation": synonyms.get(activation, activation)})


def _difference(found: Layer | None, wanted: Layer | None) -> tuple[str, str] | None:
    """The first thing that differs, as each of the two has it."""

    def facts(layer: Layer | None) -> list[str]:
        if layer is None:
            return ["no layer with weights"]
        settings = [f"{key}={value}" for key, value in layer.settings.items()]
        return [f"a layer of type {layer.kind}", *settings, f"the input {layer.reads}"]

    pairs = zip(facts(found), facts(wanted), strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1]), None)
