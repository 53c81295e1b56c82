"""Moving boxes from the frame that they were drawn in to the pixels of the upright image."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mmunified.data.findings import Findings
from mmunified.data.inspection import ImageFacts
from mmunified.data.masks import is_polygons
from mmunified.data.records import Entry

# Pixels by which rounding can put a box over the edge.
SLACK = 2


def fit_frames(
    entries: list[Entry], facts: dict[Path, ImageFacts], findings: Findings
) -> Iterator[Entry]:
    """Put each entry's boxes in pixels, in place, and leave out those for which that is a guess.

    Where the declared size is not the file's, either the image changed after labelling or the
    size is wrong. Boxes that fit only one of the two tell which, for all images that differ alike.
    """
    mismatched: dict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        image = facts[entry.image]
        width, height = entry.frame or image[:2]
        if entry.relative:
            yield _move(entry, (1, 1), image)
        elif not entry.boxes or max(abs(width - image.width), abs(height - image.height)) <= 1:
            yield entry
        elif image.orientation > 4 and (height, width) == image[:2]:
            mismatched["turned"].append(entry)
        else:
            mismatched[round(width / image.width, 2), round(height / image.height, 2)].append(entry)

    for kind, group in mismatched.items():
        fits_declared = all(_fits(entry, entry.frame or (0, 0)) for entry in group)
        fits_file = all(_fits(entry, facts[entry.image][:2]) for entry in group)
        for entry in group:
            image, frame = facts[entry.image], entry.frame or (0, 0)
            where = f"{entry.image} is {image.width}x{image.height}, not {frame[0]:g}x{frame[1]:g}"
            if fits_file and not fits_declared:
                findings.add("changed", "wrong declared sizes, replaced", where)
                yield entry
            elif fits_declared and kind == "turned":
                findings.add("changed", "images labelled before EXIF rotation, boxes turned", where)
                yield _move(entry, frame, image, image.orientation)
            elif fits_declared and not fits_file and frame[::-1] != image[:2]:
                findings.add("changed", "images resized since labelling, boxes scaled", where)
                yield _move(entry, frame, image)
            else:
                findings.add("dropped", "images of another size than their labels declare", where)


def _fits(entry: Entry, size: tuple[float, float]) -> bool:
    return all(
        box.corners[2] <= size[0] + SLACK and box.corners[3] <= size[1] + SLACK
        for box in entry.boxes
    )


def _move(
    entry: Entry, frame: tuple[float, float], image: ImageFacts, orientation: int = 1
) -> Entry:
    def move(points: tuple[float, ...]) -> list[float]:
        moved = []
        for x, y in zip(points[::2], points[1::2], strict=False):
            x, y = x / frame[0], y / frame[1]
            if orientation > 4:
                x, y = 1 - y if orientation in (6, 7) else y, 1 - x if orientation > 6 else x
            moved += [x * image.width, y * image.height]
        return moved

    for index, box in enumerate(entry.boxes):
        x1, y1, x2, y2 = move(box.corners)
        if orientation > 4:
            (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
        # Any other mask stays in its frame, and is refused if a model needs it. A crowd's may go.
        mask = [] if box.ignore and box.mask else box.mask
        if is_polygons(box.mask):
            mask = [move(polygon) for polygon in box.mask]
        entry.boxes[index] = box._replace(corners=(x1, y1, x2, y2), area=None, mask=mask)
    return entry
