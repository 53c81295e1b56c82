"""Which entry of a proposal file belongs to which image. A doubt is an error, not a guess."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from mmunified.data.coco import plain_id
from mmunified.data.files import fold, read_lines
from mmunified.data.images import IMAGE_SUFFIXES
from mmunified.data.labelled import LabelledData
from mmunified.data.proposal_files import ProposalFile, Proposals, checked_proposals, read_proposals
from mmunified.errors import UserError

SPLIT = "{split}"  # in the path of a proposal file
_ONE_EACH = f"Give each split its own file, with {SPLIT} in the path"


class Named(NamedTuple):
    """An image, with its id if it has one."""

    path: Path
    image_id: int | None = None


def _parts(path: str | Path) -> list[str]:
    """The name without its extension, and then the folders outwards."""
    *folders, name = fold(str(path)).replace("\\", "/").split("/")
    stem, suffix = os.path.splitext(name)
    return [stem if suffix in IMAGE_SUFFIXES else name, *(f for f in folders[::-1] if f != ".")]


def entry_names(paths: Sequence[Path]) -> list[str]:
    """mmdet's keys, FOLDER/NAME, with more folders if those do not tell the images apart."""
    for depth in range(2, max(len(path.parts) for path in paths) + 2):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    return names


def proposals_of_split(
    path: str | Path, data: LabelledData, split: str, is_own_file: bool = False
) -> list[Proposals]:
    """For each image of a split. Unless the file is the split's own, no entry may fit another."""
    own = [Named(sample.path, sample.image_id) for sample in data.split(split)]
    others = {Named(sample.path, sample.image_id) for sample in data.everything} - set(own)
    file = read_proposals(Path(str(path).replace(SPLIT, split)))
    listed = _as_listed(own, data) if split == "trainval" else own
    found = match_proposals(file, listed, [] if is_own_file or SPLIT in str(path) else list(others))
    by_image = dict(zip(listed, found, strict=True))
    return [by_image[image] for image in own]


def _as_listed(images: list[Named], data: LabelledData) -> list[Named]:
    """'trainval' is joined from two splits, and a proposal file follows the data's own order."""
    listing = images[0].path.parent.parent / "ImageSets/Main/trainval.txt"
    if listing.is_file():
        places = {_parts(line)[0]: number for number, line in read_lines(listing)}
        return sorted(images, key=lambda image: places.get(_parts(image.path)[0], 0))
    rows = {sample.path: row for row, sample in enumerate(data.everything)}
    return sorted(images, key=lambda image: rows[image.path])


def match_proposals(
    file: ProposalFile, images: Sequence[Named], others: Sequence[Named] = ()
) -> list[Proposals]:
    """Each image's proposals. No entry may also fit one of the data's ``others``."""
    if file.in_order:
        if len(file.in_order) != len(images):
            raise UserError(
                f"{file.path} lists {len(file.in_order):,} images by their order alone, and "
                f"there are {len(images):,}. {_ONE_EACH}"
            )
        return file.in_order
    every = [*images, *others]
    entries: dict = file.by_name or file.by_id
    keys = _keys_by_name(file, every) if file.by_name else [_id_of(image) for image in every]
    uses = Counter(key for key in keys if key in entries)
    for image, key in zip(images, keys, strict=False):
        if uses[key] > 1:
            raise UserError(f"{key!r} in {file.path} fits {image.path} and another. {_ONE_EACH}")
    missing = [image for image, key in zip(images, keys, strict=False) if key not in entries]
    # A list of results cannot mention an image that has no proposals.
    if len(missing) > (len(images) // 2 if file.by_id else 0):
        raise UserError(
            f"{file.path} has nothing for {len(missing):,} of {len(images):,} images, such as "
            f"{missing[0].path}. Its first entry is {next(iter(entries), None)!r}. Write one for "
            "these images with `mmunified proposals`"
        )
    masks: list | None = [] if any("masks" in entry for entry in entries.values()) else None
    return [entries.get(key) or checked_proposals([], masks=masks) for key in keys[: len(images)]]


def _id_of(image: Named) -> Hashable:
    if image.image_id is not None:
        return image.image_id
    return int(image.path.stem) if image.path.stem.isdecimal() else plain_id(image.path.stem)


def _keys_by_name(file: ProposalFile, images: Sequence[Named]) -> list[Hashable]:
    """For each image, the entry whose path ends most like its own. A folder given must agree."""
    ending_in = defaultdict(list)
    for name in file.by_name:
        parts = _parts(name)
        for depth in range(min(2, len(parts)), len(parts) + 1):
            ending_in[tuple(parts[:depth])].append(name)
    keys: list[Hashable] = []
    for image in images:
        parts = _parts(image.path.absolute())
        endings = (tuple(parts[:depth]) for depth in range(len(parts), 0, -1))
        names = next((ending_in[ending] for ending in endings if ending in ending_in), [None])
        names = [name for name in names if name and name.endswith(image.path.name)] or names
        if len(names) > 1:
            raise UserError(f"{file.path} has both {names[0]} and {names[1]} for {image.path}")
        keys.append(names[0])
    return keys
