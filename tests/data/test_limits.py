"""Input past a limit is refused before it can fill memory."""

import json
import os
import struct
import sys
import zlib

import psutil
import pytest
from mmengine.registry import init_default_scope

from data.layouts import TRAIN, coco_folder, found, voc_folder, write, yolo_folder
from mmunified.data import read_data
from mmunified.data.images import read_image
from mmunified.data.proposal_files import read_proposals
from mmunified.data.transforms import LoadImageFromFile
from mmunified.errors import UserError
from mmunified.unit.data import TableDataset
from mmunified.unit.data.files import read_names, reading_json
from mmunified.unit.tokeniser import Tokeniser
from mmunified.workflows.own_data import use_data
from mmunified.yolor.official.darknet_cfg import read_anchors
from models import config

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS"),
    pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning"),
]
MIB, GIB = 1024**2, 1024**3


@pytest.fixture(autouse=True)
def memory_cap():
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + GIB, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def sparse(path, size):
    os.truncate(write(path, path.read_bytes() if path.exists() else b""), size)
    return path


def png(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, b"IDAT", b"IEND")))


def float_tiff(side):
    """In colour, which Pillow does not open."""
    tags = {256: side, 257: side, 258: 32, 262: 2, 273: 8, 277: 3, 339: 3}
    fields = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + fields + bytes(4)


@pytest.mark.parametrize("side", [12_700, 30_000])
@pytest.mark.parametrize("content", [png, float_tiff, lambda side: f"P5 {side} {side} 255 "])
def test_large_images(content, side, tmp_path):
    path = write(voc_folder(tmp_path, TRAIN) / "b.jpg", content(side))
    for read in read_image, lambda path: LoadImageFromFile(color_type=3)({"img_path": path}):
        with pytest.raises(UserError, match="b.jpg is over the limit of 160 megapixels"):
            read(path)
    assert "b.jpg is over the limit" in read_data(tmp_path).report()


def table(path):
    return TableDataset(str(path), ["text"], "label", ["0", "1"])


@pytest.mark.parametrize(
    "write_folder, name, limit, read",
    [
        (voc_folder, "a.jpg", 2 * GIB, read_image),
        (coco_folder, "labels.json", 2 * GIB, read_data),
        (voc_folder, "a.xml", 64 * MIB, lambda path: read_data(path.parent)),
        (yolo_folder, "a.txt", 64 * MIB, lambda path: read_data(path.parent)),
        (yolo_folder, "classes.txt", 64 * MIB, lambda path: read_data(path.parent)),
        (yolo_folder, "train.txt", 64 * MIB, lambda path: read_data(path.parent)),
        (yolo_folder, "data.yaml", MIB, read_data),
        (voc_folder, "p.json", 2 * GIB, read_proposals),
        (voc_folder, "p.pkl", 16 * GIB, read_proposals),
        (voc_folder, "p.mat", 16 * GIB, read_proposals),
        (voc_folder, "a.cfg", 64 * MIB, lambda path: read_anchors(path, None)),
        (voc_folder, "a.tsv", 2 * GIB, table),
        (voc_folder, "answers.txt", 64 * MIB, read_names),
        (voc_folder, "vqa.json", 2 * GIB, lambda path: reading_json(path, "VQA").__enter__()),
    ],
)
def test_large_files(write_folder, name, limit, read, tmp_path):
    write_folder(tmp_path, TRAIN)
    path = sparse(tmp_path / name, limit + 1)
    with pytest.raises(UserError, match=f"{name} is over the limit of {limit // MIB:,} MiB"):
        read(path)
    path.unlink()


def test_a_pipe_is_not_waited_for(tmp_path):
    (yolo_folder(tmp_path, TRAIN) / "a.txt").unlink()
    os.mkfifo(tmp_path / "a.txt")
    with pytest.raises(UserError, match="a.txt: it is not a plain file"):
        read_data(tmp_path)


@pytest.mark.parametrize("key", ["path", "nc", "train", "names"])
def test_nested_yaml_aliases(key, tmp_path):
    lines = ["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(12))]
    settings = dict(train=".", names="[dog, cat]") | {key: "*a12"}
    lines += [f"{name}: {value}" for name, value in settings.items()]
    with pytest.raises(UserError, match=f"'{key}' must be"):
        read_data(write(yolo_folder(tmp_path, TRAIN) / "data.yaml", "\n".join(lines)))


def test_nested_xml_entities(tmp_path):
    entities = "".join(f'<!ENTITY a{n + 1} "{f"&a{n};" * 10}">' for n in range(12))
    text = f'<!DOCTYPE a [<!ENTITY a0 "x">{entities}]><annotation>&a12;</annotation>'
    write(voc_folder(tmp_path, TRAIN) / "a.xml", text)
    with pytest.raises(UserError, match="a.xml is not valid XML"):
        read_data(tmp_path)


def test_long_names_and_texts(tmp_path):
    write(yolo_folder(tmp_path / "a", TRAIN) / "classes.txt", "dog\n" + "x" * 201)
    with pytest.raises(UserError, match="classes.txt:2: .*1 to 200 characters"):
        read_data(tmp_path / "a")
    write(tmp_path / "a/classes.txt", "\n".join(map(str, range(100_001))))
    with pytest.raises(UserError, match="limit of 100,000 classes"):
        read_data(tmp_path / "a")
    listed = dict(id=9, file_name="a/" * 10**6 + "z.jpg")
    path = coco_folder(
        tmp_path / "b", TRAIN, prefix="old/", edit=lambda d: d["images"].append(listed)
    )
    assert found(read_data(path), "not found") == 1
    with pytest.raises(UserError, match="limit of 100,000 characters"):
        Tokeniser(["[CLS]", "[SEP]", "[UNK]"])([["a " * 10**7]], 128)


@pytest.mark.parametrize(
    "mask",
    [
        [[0, 0, 1e9, 0, 1e9, 1e9]],
        dict(size=[10**5] * 2, counts="0"),
        dict(size=[0, 0], counts="11"),
    ],
)
def test_masks_that_pycocotools_would_not_survive(mask, tmp_path):
    init_default_scope("mmdet")
    path = coco_folder(
        tmp_path, TRAIN, edit=lambda d: [a.update(segmentation=mask) for a in d["annotations"]]
    )
    with pytest.raises(UserError, match=r"\.jpg: the mask .* is not COCO's"):
        use_data(config("multipath/multipath-lite-mask_coco"), path)
    with pytest.raises(UserError, match="is not COCO's"):
        read_proposals(
            write(tmp_path / "p.json", json.dumps([dict(image_id=1, segmentation=mask)]))
        )
