"""The ids under which COCO results name images and classes."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmunified.data.classes import match_classes
from mmunified.data.files import MAX_JSON_BYTES, fold, read_bytes
from mmunified.data.findings import Findings
from mmunified.errors import UserError, listing
from mmunified.workflows.prediction.sources import Source


@dataclass(frozen=True)
class CocoIds:
    """Results leave out what has no id. With ``images`` None, images and frames count from 1."""

    images: dict[Path, Any] | None
    categories: dict[str, Any]

    @classmethod
    def by_convention(
        cls, sources: Sequence[Source], classes: Sequence[str], category_ids: Sequence[int] | None
    ) -> "CocoIds":
        """The training file's categories. As in COCO itself, ``000139.jpg`` is image 139."""
        numbers = {
            source.path: int(source.path.stem)
            for source in sources
            if re.fullmatch("[0-9]{1,15}", source.path.stem) and not source.is_video
        }
        categories = dict(zip(classes, category_ids or range(1, len(classes) + 1), strict=True))
        return cls(numbers if len(set(numbers.values())) == len(sources) else None, categories)

    @classmethod
    def from_file(cls, path: Path, sources: Sequence[Source], classes: Sequence[str]) -> "CocoIds":
        """A COCO file's own ids, by file name and class name. It need not have annotations."""
        content = read_bytes(path, MAX_JSON_BYTES)
        try:
            document = json.loads(content)
            images = [(_parts(one["file_name"]), one["id"]) for one in document["images"]]
            named = {str(one["name"]): one["id"] for one in document["categories"]}
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(
                f"{path} is not a COCO file with images (id, file_name) and categories (id, "
                f"name): {type(error).__name__}: {error}. Correct it, or export again."
            ) from error
        labels = match_classes(list(named), classes, Counter(list(named)), Findings())
        categories = {classes[k]: i for k, i in zip(labels, named.values(), strict=True) if k >= 0}
        return cls(_match_images(images, sources, path), categories)


def _parts(name: str) -> list[str]:
    """A path's file name, then its folders outward."""
    return re.split(r"[\\/]+", fold(name).strip())[::-1]


def _match_images(
    images: list[tuple[list[str], Any]], sources: Sequence[Source], path: Path
) -> dict[Path, Any]:
    """Each image goes with the listed one whose path ends most like its own."""
    by_name = defaultdict(list)
    for parts, image_id in images:
        by_name[parts[0]].append((parts, image_id))
    ids: dict[Path, Any] = {}
    owners: dict[str, Path] = {}
    for source in sources:
        own = _parts(os.path.abspath(source.path))
        likeness = [(len(os.path.commonprefix([own, parts])), i) for parts, i in by_name[own[0]]]
        if source.is_video or not likeness:
            continue
        most = max(depth for depth, _ in likeness)
        image_id, *rivals = (i for depth, i in likeness if depth == most)
        if any(rival != image_id for rival in rivals):
            raise UserError(f"{path} lists several images like {source.path}. List each once.")
        if (owner := owners.setdefault(str(image_id), source.path)) != source.path:
            raise UserError(
                f"{owner} and {source.path} both fit image {image_id} of {path}. Give only the "
                "images that it lists."
            )
        ids[source.path] = image_id
    if not ids:
        listed = listing([parts[0] for parts, _ in images], 3) or "no images"
        raise UserError(f"{path} lists {listed}, and none of the inputs. Give their own file.")
    return ids
