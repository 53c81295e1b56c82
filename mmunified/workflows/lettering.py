"""Text in any script, drawn with the fonts that this machine has."""

import re
import unicodedata
from functools import lru_cache
from itertools import groupby

import matplotlib
import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont, features

# It comes with matplotlib, and has Latin, Greek and Cyrillic. OpenCV 4's fonts have only ASCII.
_USUAL_FONT = f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf"
_STYLED = re.compile("bold|italic|oblique|light|thin|black|serif|lastresort", re.IGNORECASE)
_LONGEST = 200  # characters


def drawable(text: str) -> str:
    """One line, in which a character that would come out wrong is its code, as in <U+732B>."""
    line = " ".join(unicodedata.normalize("NFC", text[:_LONGEST]).split())
    return "".join(one if _font_file(one) else f"<U+{ord(one):04X}>" for one in line)


def font_families(text: str) -> list[str]:
    """For matplotlib to draw a ``drawable`` text with."""
    files = list(filter(None, dict.fromkeys([_USUAL_FONT, *map(_font_file, text)])))
    for file in files[1:]:
        font_manager.fontManager.addfont(file)
    return [font_manager.get_font(file).family_name for file in files]


@lru_cache(maxsize=1024)
def tag(text: str, colour: tuple[int, int, int], size: int) -> np.ndarray:
    """The text on a patch of an RGB colour, (H, W, 3) BGR."""
    runs = [(_font(file, size), "".join(run)) for file, run in groupby(drawable(text), _font_file)]
    ends = np.cumsum([2, *(font.getlength(run) for font, run in runs)])
    ascent, descent = _font(_USUAL_FONT, size).getmetrics()
    patch = Image.new("RGB", (round(ends[-1]) + 2, ascent + descent), colour)
    is_dark = 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] < 128
    for left, (font, run) in zip(ends.tolist(), runs, strict=False):
        ImageDraw.Draw(patch).text((left, ascent), run, "white" if is_dark else "black", font, "ls")
    return np.asarray(patch)[..., ::-1]


@lru_cache(maxsize=64)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@lru_cache(maxsize=2**14)
def _font_file(character: str) -> str | None:
    kind, direction = unicodedata.category(character), unicodedata.bidirectional(character)
    needs_shaping = direction in ("R", "AL") or kind == "Mc"  # as Arabic, Hebrew and Hindi do
    if kind in ("Cc", "Cs", "Co") or (needs_shaping and not features.check("raqm")):
        return None
    if _has(_USUAL_FONT, character):
        return _USUAL_FONT
    return next((file for file in _system_fonts() if _has(file, character)), None)


def _has(file: str, character: str) -> bool:
    try:
        font = font_manager.get_font(file)
    except (OSError, RuntimeError):
        return False
    return font.scalable and font.get_char_index(ord(character)) != 0


@lru_cache(maxsize=1)
def _system_fonts() -> list[str]:
    """Plain ones first. matplotlib's own list would miss those installed since it first ran."""
    return sorted(
        font_manager.findSystemFonts(), key=lambda file: (bool(_STYLED.search(file)), file)
    )
