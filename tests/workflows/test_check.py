import json

import numpy as np
import pytest

from data.layouts import (
    TRAIN,
    VAL,
    image,
    voc_folder,
    write,
)
from mmunified.data.dataset import class_colour
from mmunified.data.images import read_image
from mmunified.workflows.check import check
from mmunified.workflows.drawing import contact_sheet, draw_boxes


def test_check(tmp_path):
    voc_folder(tmp_path / "data/train", TRAIN)
    voc_folder(tmp_path / "data/val", VAL)
    result = json.loads(json.dumps(check(tmp_path / "data", tmp_path / "out")))
    assert result["splits"]["train"] == dict(
        images=3, boxes=3, ignored=0, background=1, per_class=dict(cat=1, dog=2)
    )
    assert "VOC labels, 2 classes" in result["report"]
    assert read_image(result["picture"]).shape == (248, 1940, 3)


def test_check_finds_damage_inside_a_file(tmp_path):
    (voc_folder(tmp_path / "data", TRAIN) / "b.jpg").unlink()
    content = image(tmp_path / "data/b.png").read_bytes()
    write(tmp_path / "data/b.png", content[:100] + bytes(500) + content[600:])
    assert (
        "cannot be read (1): b.png is damaged"
        in check(tmp_path / "data", tmp_path / "out")["report"]
    )


def test_boxes_are_drawn_in_place_on_a_copy():
    blank = np.zeros((200, 300, 3), np.uint8)
    drawn = draw_boxes(blank, [[50, 60, 150, 160]], [1], ["a", "b"], [0.9])
    assert not blank.any() and not drawn[65:155, 55:145].any()
    assert tuple(drawn[160, 100]) == tuple(drawn[100, 150]) == class_colour(1)[::-1]


def test_non_ascii_names_are_not_placeholders():
    blank = np.zeros((100, 100, 3), np.uint8)
    first, second = (draw_boxes(blank, [[9, 50, 90, 90]], [0], [name]) for name in ("кот", "пёс"))
    assert (first != second).any()


@pytest.mark.parametrize("boxes", [[], [[-9, -9, 99, 99]]])
def test_tiny_images(boxes):
    drawn = draw_boxes(np.zeros((2, 3, 3), np.uint8), boxes, [0] * len(boxes), ["a long name"])
    assert contact_sheet([drawn] * 3, columns=2).shape == (2 * 324 + 4, 2 * 484 + 4, 3)
