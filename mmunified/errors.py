"""The one exception that stands for a user's mistake."""

from collections.abc import Collection


class UserError(ValueError):
    """Bad input or settings. The message names the file or setting, and the remedy."""


def check_choice(setting: str, value: object, choices: Collection[object]) -> None:
    """Refuses a setting that is not one of ``choices``."""
    if value not in choices:
        raise UserError(f"{setting}={value!r} is unknown: use {', '.join(map(repr, choices))}")
