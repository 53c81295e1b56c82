import contextlib
import random

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from data.layouts import image, write
from garbling import garbled
from mmunified.data import inspection
from mmunified.data.findings import Findings
from mmunified.data.images import find_images, read_image, read_reduced, to_eight_bit
from mmunified.data.inspection import inspect_image, inspect_images
from mmunified.data.transforms import read_shrunk, resize_long_side
from mmunified.errors import UserError

pytestmark = pytest.mark.legacy  # Each OpenCV decodes in its own way.


@pytest.mark.parametrize(
    "mode, suffix",
    [("RGB", "webp"), ("RGB", "tif"), ("RGB", "bmp"), ("RGBA", "png"), ("P", "png")]
    + [
        ("CMYK", "jpg"),
        ("L", "png"),
        ("LA", "png"),
        ("RGBA", "tif"),
        ("CMYK", "tif"),
        ("P", "tif"),
    ],
)
def test_modes(tmp_path, mode, suffix):
    path = tmp_path / f"é x.{suffix}"
    picture = Image.new("RGB", (16, 8), (204, 102, 51)).convert(mode)
    if "A" in mode:
        picture.putalpha(60)
    picture.save(path)
    assert inspect_image(path)[:2] == (16, 8)
    pixels = read_image(path)
    assert pixels.shape == (8, 16, 3) and pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels[4, 8], 127 if "L" in mode else (51, 102, 204), atol=4)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_deep_images_fill_the_range(tmp_path, bits, suffix):
    path = tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), np.array([[0, (2**bits - 1) // 3, 2**bits - 1]], np.uint16))
    assert read_image(path).tolist() == [[[0] * 3, [85] * 3, [255] * 3]]


@pytest.mark.parametrize("channels", [1, 3])
def test_float_images(tmp_path, channels):
    cv2.imwrite(str(tmp_path / "a.tif"), np.full((1, 2, channels), 0.2, np.float32), [259, 1])
    assert read_image(tmp_path / "a.tif").tolist() == [[[51] * 3] * 2]
    assert to_eight_bit(np.array([0, 0.2, 1, np.nan], np.float32)).tolist() == [0, 51, 255, 0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_format_is_turned_as_pillow_turns_it(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[274] = orientation
    stored = Image.fromarray(np.uint8([[0, 50, 100], [150, 200, 250]]).repeat(8, 0).repeat(8, 1))
    stored.save(path, exif=exif, **({} if suffix == "tif" else dict(quality=100, lossless=True)))
    stored.info["exif"] = exif.tobytes()
    wanted = ImageOps.exif_transpose(stored)
    np.testing.assert_allclose(read_image(path)[..., 0] * 1.0, wanted, atol=2)
    assert inspect_image(path)[:3] == (*wanted.size, orientation)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("lost", [b"", bytes(1024)], ids=["hole", "zeros"])
def test_damage_in_the_middle_is_found(tmp_path, suffix, lost):
    path = image(tmp_path / f"a.{suffix}", (160, 120), compression="tiff_lzw")
    content, findings = path.read_bytes(), Findings()
    write(path, content[:3000] + lost + content[4024:])
    assert not inspect_images([path], findings) and f"{path} is damaged" in findings.lines()[0]


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    "size, divisor", [((640, 480), 8), ((644, 480), 4), ((160, 120), 2), ((641, 480), 1)]
)
def test_a_reduced_decoding_is_the_full_one_shrunk(tmp_path, size, divisor, orientation):
    exif, path = Image.Exif(), tmp_path / "a.jpg"
    exif[274] = orientation
    Image.open(image(tmp_path / "a.png", (4, 3))).resize(size).save(path, exif=exif)
    wanted, factors = resize_long_side(read_image(path), 64)
    pixels, own_factors = read_shrunk(path, 64)
    assert read_reduced(path, 64)[1] == divisor and own_factors == factors
    assert np.abs(pixels * 1.0 - wanted).mean() < 3


def test_a_cameras_padding_is_kept_and_reported(tmp_path):
    path, findings = image(tmp_path / "a.jpg"), Findings()
    wanted, content = read_image(path), path.read_bytes()
    write(path, content[:-2] + bytes(1024) + content[-2:])
    assert inspect_images([path], findings) and (read_image(path) == wanted).all()
    assert findings.lines() == [
        f"Suspicious: JPEG files with stray bytes, perhaps damaged (1): {path}"
    ]


def before_tables(extra):
    return lambda content: content.replace(b"\xff\xdb", extra + b"\xff\xdb", 1)


def zeroed_scan_fields(content):
    fields = content.index(b"\xff\xda") + 11
    return content[:fields] + bytes(3) + content[fields + 3 :]


VIDEO = b"ftypmp42\xff\xda" + bytes(900) + b"moov\xff\xd9"
QUIRKS = {
    "half a colour profile": before_tables(b"\xff\xe2\0\x14ICC_PROFILE\0\1\2half"),
    "stray bytes in the header": before_tables(b"\1\2\3"),
    "Samsung's scan": zeroed_scan_fields,
    "padding and a video": lambda content: content[:-2] + bytes(99) + content[-2:] + VIDEO,
}


@pytest.mark.parametrize("quirk", QUIRKS.values(), ids=QUIRKS)
def test_a_cameras_quirk_neither_drops_a_jpeg_nor_hides_damage(tmp_path, quirk):
    pixels = np.random.default_rng(0).integers(0, 255, (96, 128, 3), np.uint8)
    path = tmp_path / "a.jpg"
    Image.fromarray(pixels).save(path)
    content, wanted = path.read_bytes(), read_image(path)
    write(path, quirk(content))
    assert inspect_image(path)[:2] == (128, 96) and (read_image(path) == wanted).all()
    write(path, quirk(content[:2000] + content[-2:]))
    with pytest.raises(UserError, match="damaged"):
        inspect_image(path)


def test_a_png_with_megabytes_of_metadata_is_read(tmp_path):
    history, exif = PngImagePlugin.PngInfo(), Image.Exif()
    history.add_text("Raw profile type xmp", "edit" * 2**19, zip=True)
    exif[274] = 6
    path = image(tmp_path / "a.png", (16, 8), pnginfo=history, exif=exif)
    assert inspect_image(path)[:3] == (8, 16, 6) and read_image(path).shape == (16, 8, 3)


def test_a_large_folder_is_checked_again_only_where_it_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "REMEMBERED_BYTES", 1)
    monkeypatch.setattr(inspection, "user_cache_path", lambda name: tmp_path / "cache")
    paths, checked = [image(tmp_path / f"data/{name}.png") for name in "abc"], []
    first = inspect_images(paths, Findings())
    image(paths[1], (9, 7))
    monkeypatch.setattr(
        inspection, "inspect_image", lambda p: checked.append(p) or inspect_image(p)
    )
    second = inspect_images(paths, Findings())
    assert checked == [paths[1]] and second[paths[1]][:2] == (9, 7)
    assert second == first | {paths[1]: second[paths[1]]}
    write(next(tmp_path.glob("cache/*/*")), '{"a.png": [')
    assert inspect_images(paths, Findings()) == second


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp"])
def test_a_garbled_image_that_passes_the_check_can_be_read(tmp_path, suffix):
    exif, rng, passed = Image.Exif(), random.Random(0), 0
    exif[274] = 6
    path = image(tmp_path / f"a.{suffix}", (16, 8), exif=exif)
    content = path.read_bytes()
    for _ in range(300):
        write(path, garbled(content, rng))
        facts = None
        with contextlib.suppress(UserError):
            facts = inspect_image(path)
        if facts:
            assert read_image(path).shape == (facts.height, facts.width, 3)
            passed += 1
    assert 0 < passed < 300


@pytest.mark.parametrize("content", [b"", b"<html>", None])
def test_unreadable(tmp_path, content):
    if content is not None:
        write(tmp_path / "a.jpg", content)
    for read in read_image, inspect_image:
        with pytest.raises(UserError, match="a.jpg"):
            read(tmp_path / "a.jpg")


def test_find_images(tmp_path):
    for name in "b.JPG", "a/c.png", "._b.JPG", ".cache/d.jpg", "__MACOSX/e.jpg", "f.txt":
        write(tmp_path / name, "")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]
