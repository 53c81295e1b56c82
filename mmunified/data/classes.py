"""Class names: which ones a data set has, and how they map to those of a config or checkpoint."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from mmunified.data.findings import Findings
from mmunified.errors import UserError, listing

MAX_CLASSES = 100_000
MAX_NAME_LENGTH = 200


def clean_name(name: str, where: str) -> str:
    name = " ".join(re.sub(r"[\x00-\x1f]", " ", unicodedata.normalize("NFC", name)).split())
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise UserError(f"{where}: a class name must have 1 to {MAX_NAME_LENGTH} characters.")
    return name


def _key(name: str) -> str:
    # 'a' and 'A' are different classes wherever single letters are classes.
    name = unicodedata.normalize("NFC", name).strip()
    return re.sub(r"[\s_-]+", " ", name.casefold()) if len(name) > 1 else name


def own_classes(class_lists: list[list[str]], counts: Counter[str]) -> tuple[str, ...]:
    """The classes of a data set. Spellings of a name are one class, unless a list has both."""
    if not class_lists:
        commonest = {_key(name): name for name in sorted(counts, key=lambda n: (counts[n], n))}
        return tuple(sorted(commonest.values()))
    classes: dict[str, None] = {}
    for names in class_lists:
        known = {_key(name) for name in classes}
        spellings = Counter(map(_key, set(names)))
        classes.update(
            (name, None) for name in names if _key(name) not in known or spellings[_key(name)] > 1
        )
    return tuple(classes)


def match_classes(
    names: Sequence[str], classes: Sequence[str], counts: Counter[str], findings: Findings
) -> list[int]:
    """For each of the data's names, its index in `classes`, or -1."""
    exact = {name: index for index, name in enumerate(classes)}
    if len(exact) < len(classes):
        repeated = Counter(classes).most_common(1)[0][0]
        raise UserError(f"The class {repeated!r} is given twice. List each class once.")
    by_key = defaultdict(list)
    for name, index in exact.items():
        by_key[_key(name)].append(index)

    labels = []
    for name in names:
        similar = by_key.get(_key(name), [])
        if name in exact:
            labels.append(exact[name])
        elif len(similar) == 1:
            labels.append(similar[0])
            renaming = f"{name!r} as {classes[similar[0]]!r}"
            findings.add("changed", "class names read in another spelling", renaming)
        else:
            labels.append(-1)
            if counts[name]:
                findings.add("dropped", "boxes of a class not asked for", repr(name), counts[name])
    if not any(label >= 0 and counts[name] for name, label in zip(names, labels, strict=True)):
        raise UserError(
            f"The data has boxes of {listing([name for name in names if counts[name]])}, but the "
            f"classes asked for are {listing(classes)}. Rename the classes in one of them."
        )
    return labels
