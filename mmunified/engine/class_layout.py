"""Which rows of a head's tensors belong to which class."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mmdet.models import BBoxHead, FCNMaskHead, RPNHead
from torch import Tensor, nn


@dataclass(frozen=True)
class ClassLayout:
    """A layer's outputs: in each group, some others, ``width`` for each class, and more others."""

    groups: int = 1
    before: int = 0
    width: int = 1
    after: int = 0

    def rows(self, classes: Sequence[Hashable]) -> list[Hashable]:
        """A key for each output, which is the same for the same output under other classes."""
        group: list[Hashable] = [("before", n) for n in range(self.before)]
        group += [("class", name, n) for name in classes for n in range(self.width)]
        group += [("after", n) for n in range(self.after)]
        return [(index, key) for index in range(self.groups) for key in group]

    def carry(
        self,
        old: Tensor,
        fresh: Tensor,
        axis: int,
        old_classes: Sequence[Hashable],
        classes: Sequence[Hashable],
    ) -> Tensor | None:
        """``fresh`` with every output that ``old`` has too; None if more than classes differ."""
        old_rows = {key: row for row, key in enumerate(self.rows(old_classes))}
        rows = self.rows(classes)
        source, merged = old.movedim(axis, 0), fresh.movedim(axis, 0).clone()
        if source.shape != (len(old_rows), *merged.shape[1:]) or len(merged) != len(rows):
            return None
        pairs = {row: old_rows[key] for row, key in enumerate(rows) if key in old_rows}
        merged[list(pairs)] = source[list(pairs.values())].to(fresh)
        return merged.movedim(0, axis)


def class_tensors(model: nn.Module) -> dict[str, tuple[ClassLayout, int]]:
    """The layout and output axis of each tensor that depends on the classes, by state-dict key.

    A head declares its layers by ``class_layouts()``; mmdet's own heads are known here. What
    ``ImplicitHead`` added to a layer has that layer's layout.
    """
    found = {}
    for prefix, head in model.named_modules():
        declared = getattr(head, "class_layouts", None)
        layouts = declared() if declared else _stock_layouts(head)
        refined = layouts.keys() & set(getattr(head, "implicit", ())) if layouts else ()
        layouts |= {f"implicit.{name}": layouts[name] for name in refined}
        for name, layout in layouts.items():
            for key, axis in _output_axes(head.get_submodule(name), f"{prefix}.{name}"):
                found[key] = layout, axis
    return found


def _stock_layouts(head: Any) -> dict[str, ClassLayout]:
    layouts = {}
    if isinstance(head, BBoxHead):
        if head.with_cls:
            layouts["fc_cls"] = ClassLayout(after=len(head.fc_cls.weight) - head.num_classes)
        if head.with_reg and not head.reg_class_agnostic:
            layouts["fc_reg"] = ClassLayout(width=head.bbox_coder.encode_size)
    elif isinstance(head, FCNMaskHead) and not head.class_agnostic:
        layouts["conv_logits"] = ClassLayout()
    elif hasattr(head, "cls_out_channels") and not isinstance(head, RPNHead):
        for name, child in head.named_children():
            layer = child[0] if isinstance(child, nn.ModuleList) and len(child) else child
            if name.endswith("_cls") and isinstance(layer, nn.Conv2d | nn.Linear):
                groups = len(layer.weight) // head.cls_out_channels
                layouts[name] = ClassLayout(groups, after=head.cls_out_channels - head.num_classes)
    return layouts


def _output_axes(module: Any, prefix: str) -> Iterator[tuple[str, int]]:
    """Implicit knowledge declares its ``output_axes``; a layer's outputs are axis 0."""
    own = {name: 0 for name, _ in module.named_parameters(recurse=False)}
    if axes := getattr(module, "output_axes", own):
        yield from ((f"{prefix}.{name}", axis) for name, axis in axes.items())
    else:
        for name, child in module.named_children():
            yield from _output_axes(child, f"{prefix}.{name}")
