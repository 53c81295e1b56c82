"""Names in any script are drawn as themselves, or as their codes, and never as empty boxes."""

import warnings

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from mmunified.workflows import lettering
from mmunified.workflows.lettering import drawable, font_families, tag

WHITE = (255, 255, 255)


def ink(picture):
    dark = np.asarray(picture).min(-1) < 128
    return dark[np.ix_(*(range(at.min(), at.max() + 1) for at in dark.nonzero()))]


@pytest.mark.parametrize("name", ["été", "пёс", "γάτα", "猫", "ねこ"])
def test_a_name_is_drawn_as_a_font_that_has_it_would(name):
    if drawable(name) != name:
        pytest.skip("no font here has this script")
    plain = Image.new("RGB", (200, 80), WHITE)
    font = ImageFont.truetype(lettering._font_file(name[0]), 30)
    ImageDraw.Draw(plain).text((2, 10), name, "black", font)
    assert np.array_equal(ink(tag(name, WHITE, 30)), ink(plain))
    assert not np.array_equal(
        tag(name, WHITE, 30), tag(chr(ord(name[0]) + 1) + name[1:], WHITE, 30)
    )


def test_accents_are_joined_and_what_no_font_has_is_named():
    assert drawable("e\u0301te\u0301\n2") == "été 2"
    assert drawable("a\x1b\udc80\U0010fffe") == "a<U+001B><U+DC80><U+10FFFE>"


def test_matplotlib_misses_no_glyph(tmp_path):
    figure, text = Figure(), drawable("cat 猫 고양이 кот \U0010fffe")
    figure.text(0, 0.5, text, fontfamily=font_families(text))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        figure.savefig(tmp_path / "text.png")
    assert text.startswith("cat ") and text.endswith("кот <U+10FFFE>")
