"""The one exception that stands for a user's mistake, and the wording of its messages."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager


class UserError(ValueError):
    """Bad input or settings. The message names the file or setting, and the remedy."""


def check_choice(setting: str, value: object, choices: Collection[object]) -> None:
    """Refuses a setting that is not one of ``choices``."""
    if value not in choices:
        raise UserError(f"{setting}={value!r} is unknown: use {', '.join(map(repr, choices))}")


def listing(names: Sequence[str], limit: int = 12) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return printable(", ".join(names[:limit])) + more


@contextmanager
def naming_failed_download(name: str) -> Iterator[None]:
    """For fetching pretrained weights. A damaged file raises RuntimeError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot fetch the pretrained weights {name}: {error}. Check the network, or train "
            "with --scratch or --weights"
        ) from error


def printable(text: str) -> str:
    """For a terminal, which would obey the control codes in a name. Line breaks stay."""
    return re.sub(r"[\0-\t\v-\x1f\x7f-\x9f\ud800-\udfff]", lambda code: ascii(code[0])[1:-1], text)
