"""Prediction refinement in mmdet's dense heads and RoI box heads."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.models import BBoxHead
from mmdet.registry import MODELS
from torch import nn

from mmunified.errors import UserError, check_choice
from mmunified.implicit.in_turn import InTurn
from mmunified.implicit.knowledge import ImplicitKnowledge, checked_settings
from mmunified.implicit.wrapping import DEFAULTS, wrapped_settings

_PREDICTING = ("_cls", "_reg", "_centerness", "_obj", "_iou")  # how mmdet's names for them end


@MODELS.register_module("ImplicitHead")
def with_refinement(
    wraps: dict,
    refine: Mapping | None = DEFAULTS,
    refined_layers: Sequence[str] | None = None,
    **settings: Any,
) -> nn.Module:
    """The head ``wraps``, with one g for each predicting layer and level.

    g acts on the layer's own output, before any scale or activation. The result is the stock head
    with one more child, ``implicit``, so its class, initialisation and state-dict keys are
    unchanged.

    Args:
        wraps: The config of a dense head or an RoI box head, of which the type is enough.
        refine: Settings of ``ImplicitKnowledge``; by default, a multiplied vector. None is off.
        refined_layers: Names of the head's layers; by default those that predict classes, boxes,
            centerness, objectness and IoU.
        settings: The head's own, such as ``num_classes``, which a config usually inherits.
    """
    refine = checked_settings("refine", refine)
    head = MODELS.build(wrapped_settings(wraps, settings))
    if refine is None:
        return head
    if not isinstance(head, BBoxHead) and not hasattr(head, "prior_generator"):
        raise UserError(
            f"ImplicitHead wraps a dense head with priors or an RoI box head, and {wraps['type']} "
            "is neither. ImplicitNeck works with any head"
        )
    layers = _layers_by_level(head)
    names = refined_layers or [name for name in layers if name.endswith(_PREDICTING)]
    if not names:
        raise UserError(
            f"Cannot tell which layers of {wraps['type']} predict: set refined_layers to some of "
            f"{list(layers)}"
        )
    head.implicit = nn.ModuleDict()
    for name in names:
        check_choice("refined_layers", name, layers)
        knowledge = [ImplicitKnowledge(len(layer.weight), **refine) for layer in layers[name]]
        head.implicit[name] = InTurn(knowledge, caller=head)
        for layer in set(layers[name]):
            head.implicit[name].follow(layer)
    return head


def _layers_by_level(head: Any) -> dict[str, list]:
    """The children that are a layer for all levels, or a list of one layer per level."""
    num_levels = 1 if isinstance(head, BBoxHead) else head.prior_generator.num_levels
    found = {}
    for name, child in head.named_children():
        layers = list(child) if isinstance(child, nn.ModuleList) else [child] * num_levels
        if len(layers) == num_levels and all(isinstance(x, nn.Conv2d | nn.Linear) for x in layers):
            found[name] = layers
    return found
