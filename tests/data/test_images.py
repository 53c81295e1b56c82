import cv2
import numpy as np
import pytest
from PIL import Image

from data.layouts import (
    image,
    write,
)
from mmunified.data.images import find_images, inspect_image, read_image, to_eight_bit
from mmunified.errors import UserError


@pytest.mark.parametrize(
    "mode, suffix",
    [("RGB", "webp"), ("RGB", "tif"), ("RGB", "bmp"), ("RGBA", "png"), ("P", "png")]
    + [("CMYK", "jpg"), ("L", "png"), ("LA", "png")],
)
def test_modes(tmp_path, mode, suffix):
    path = tmp_path / f"é x.{suffix}"
    Image.new("RGB", (16, 8), (204, 102, 51)).convert(mode).save(path)
    pixels = read_image(path)
    assert pixels.shape == (8, 16, 3) and pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels[4, 8], 127 if "L" in mode else (51, 102, 204), atol=4)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_deep_images_fill_the_range(tmp_path, bits, suffix):
    path = tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), np.array([[0, (2**bits - 1) // 3, 2**bits - 1]], np.uint16))
    assert read_image(path).tolist() == [[[0] * 3, [85] * 3, [255] * 3]]


def test_float_images():
    assert to_eight_bit(np.array([0, 0.2, 1, np.nan], np.float32)).tolist() == [0, 51, 255, 0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_measured_size_is_the_decoded_size(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = image(tmp_path / f"a.{suffix}", exif=exif)
    assert inspect_image(path)[:2] == read_image(path).shape[1::-1]


@pytest.mark.parametrize("content", [b"", b"<html>", None])
def test_unreadable(tmp_path, content):
    if content is not None:
        write(tmp_path / "a.jpg", content)
    for read in read_image, inspect_image:
        with pytest.raises(UserError, match="a.jpg"):
            read(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_huge_image_is_refused_from_its_header(tmp_path, side):
    with pytest.raises(UserError, match="megapixels"):
        read_image(write(tmp_path / "a.pgm", f"P5 {side} {side} 255 "))


def test_find_images(tmp_path):
    for name in "b.JPG", "a/c.png", "._b.JPG", ".cache/d.jpg", "__MACOSX/e.jpg", "f.txt":
        write(tmp_path / name, "")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]
