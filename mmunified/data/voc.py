"""Pascal VOC XML: VOCdevkit, the exports of Roboflow and CVAT, and LabelImg's files."""

from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from mmunified.data.classes import clean_name
from mmunified.data.files import fold, read_bytes, read_lines, with_suffix
from mmunified.data.findings import Findings
from mmunified.data.images import IMAGE_SUFFIXES
from mmunified.data.layout import SPLIT_WORDS, Folder, group_splits, pair_labels, path_parts
from mmunified.data.records import Annotations, Box, Entry
from mmunified.errors import UserError


def read_voc(folder: Folder, findings: Findings) -> Annotations | None:
    pairs = pair_labels(with_suffix(folder.own, [".xml"]), folder.images)
    paired = {image for images in pairs.values() for image in images}
    unpaired = defaultdict(list)
    for image in folder.images:
        if image not in paired:
            unpaired[fold(image.name)].append(image)

    entries: dict[Path, Entry] = {}
    is_voc = False
    for path, images in pairs.items():
        if (root := _parse(path)) is None:
            continue
        is_voc = True
        # The name inside goes stale when files are renamed, so it only settles what is left open.
        name = fold("".join(path_parts(root.findtext("filename") or "")[-1:]))
        if not images and len(unpaired.get(name, ())) == 1:
            images = unpaired.pop(name)
        if not images:
            findings.add("dropped", "label files whose image was not found", path)
            continue
        image = next((image for image in images if fold(image.name) == name), images[0])
        if image in entries:
            raise UserError(
                f"{entries[image].label_file} and {path} both label {image}. Remove one of them."
            )
        entries[image] = _entry(root, path, image, findings)
    if not is_voc:
        return None

    image_folders = {image.parent for image in entries}
    for image in folder.images:
        if image not in entries and image.parent in image_folders:
            findings.add(
                "dropped", "images with no XML file (background needs an empty one)", image
            )
    return Annotations("VOC", group_splits(_assign(list(entries.values()), folder, findings)))


def _parse(path: Path) -> ElementTree.Element | None:
    try:
        root = ElementTree.fromstring(read_bytes(path).strip(b" \t\r\n"))
    except UserError:
        raise
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(
            f"{path} is not valid XML: {error}. Correct it and save it as UTF-8, or remove it."
        ) from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root if root.tag == "annotation" or root.find("object/bndbox") is not None else None


def _entry(root: ElementTree.Element, path: Path, image: Path, findings: Findings) -> Entry:
    def number(element: ElementTree.Element, tag: str, place: str, default: str = "") -> float:
        text = (element.findtext(tag) or "").strip() or default
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise UserError(f"{path}{place}: <{tag}> must be a number, not {text!r:.40}.") from None

    boxes = []
    for index, element in enumerate(root.findall("object"), start=1):
        place = f": object {index}"
        if (bndbox := element.find("bndbox")) is None:
            findings.add("dropped", "objects with no <bndbox>", f"{path}{place}")
            continue
        name = clean_name(element.findtext("name") or "", f"{path}{place}")
        # VOC counts pixels from 1. As in mmdet, all four values move.
        corners = [number(bndbox, tag, place) - 1 for tag in ("xmin", "ymin", "xmax", "ymax")]
        difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
        boxes.append(Box(name, tuple(corners), place, difficult))
    frame = number(root, "size/width", "", "0"), number(root, "size/height", "", "0")
    return Entry(image, path, boxes, frame if min(frame) > 0 else None)


def _assign(
    entries: list[Entry], folder: Folder, findings: Findings
) -> list[tuple[str | None, Entry]]:
    """Each entry's splits: by the ImageSets lists of its data set, or else by its folder."""
    lists: dict[Path, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in with_suffix(folder.nearby, [".txt"]):
        # Other names here are per-class lists, such as 'dog_train.txt'.
        if split := SPLIT_WORDS.get(path.stem.lower()):
            if path.parent.name.lower() == "imagesets":
                lists[path.parents[1]][split].append(path)
            elif [name.lower() for name in path.parts[-3:-1]] == ["imagesets", "main"]:
                lists[path.parents[2]][split].append(path)
            elif path.parent == folder.root:
                lists[path.parent][split].append(path)

    assigned: list[tuple[str | None, Entry]] = []
    listed = set()
    for base, by_split in lists.items():
        by_name = defaultdict(list)
        for entry in entries:
            if entry.label_file.parts[: len(base.parts)] == base.parts:
                parts = path_parts(fold(str(entry.label_file.with_suffix(""))))
                for length in range(1, len(parts) - len(base.parts) + 2):
                    by_name[parts[-length:]].append(entry)
        if "train" in by_split:
            by_split.pop("trainval", None)
        for split, path in ((split, path) for split, paths in by_split.items() for path in paths):
            for number, line in read_lines(path):
                if line.lower().endswith((*IMAGE_SUFFIXES, ".xml")):
                    line = line.rpartition(".")[0]
                parts = path_parts(fold(line))
                found = by_name.get(parts) or by_name.get(parts[-1:], [])
                if len(found) == 1:
                    assigned.append(("train" if split == "trainval" else split, found[0]))
                    listed.add(found[0].image)
                else:
                    findings.add(
                        "dropped", "listed names with no labelled image", f"{path}:{number}"
                    )
    return assigned + [
        (folder.split_of(entry.image) or folder.split_of(entry.label_file), entry)
        for entry in entries
        if entry.image not in listed
    ]
