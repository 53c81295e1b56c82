"""What the wrappers of mmdet's necks and heads share."""

from collections.abc import Mapping
from types import MappingProxyType

from mmunified.errors import UserError

DEFAULTS: Mapping = MappingProxyType({})  # of ``align`` and ``refine``, for which None means off


def wrapped_settings(wraps: object, settings: dict) -> dict:
    """The config of the wrapped part."""
    if not isinstance(wraps, Mapping) or "type" not in wraps:
        raise UserError(
            "wraps takes one part's config, such as dict(type='FPN'). In a list of necks, wrap the "
            "last one"
        )
    return {**wraps, **settings}
