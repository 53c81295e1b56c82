"""What was dropped, changed or looks suspicious while reading."""

from dataclasses import dataclass, field
from typing import Any, Literal

Action = Literal["dropped", "changed", "suspicious"]
MAX_EXAMPLES = 3


@dataclass
class Findings:
    """For each action and reason, how often it came up and the first few places."""

    tally: dict[tuple[Action, str], tuple[int, tuple[str, ...]]] = field(default_factory=dict)

    def add(self, action: Action, reason: str, where: object, count: int = 1) -> None:
        total, examples = self.tally.get((action, reason), (0, ()))
        if len(examples) < MAX_EXAMPLES:
            examples += (str(where),)
        self.tally[action, reason] = (total + count, examples)

    def copy(self) -> "Findings":
        return Findings(dict(self.tally))

    def records(self) -> list[dict[str, Any]]:
        return [
            dict(action=action, reason=reason, count=count, examples=list(examples))
            for (action, reason), (count, examples) in self.tally.items()
        ]

    def lines(self) -> list[str]:
        return [
            f"{action.capitalize()}: {reason} ({count:,}): {'; '.join(examples)}"
            for (action, reason), (count, examples) in self.tally.items()
        ]
