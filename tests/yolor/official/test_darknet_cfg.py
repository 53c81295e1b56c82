import contextlib
import random

import numpy as np
import pytest

from garbling import garbled
from mmunified.errors import UserError
from mmunified.yolor.official.architectures import Architecture
from mmunified.yolor.official.darknet_cfg import read_anchors
from official_files import Darknet, table_shapes

TINY = Architecture("tiny", True, 21)
TEXT = Darknet().text
ANCHORS = [[[10 * i, 10 * i + 1] for i in range(first, first + 3)] for first in (1, 4, 7)]


def read(folder, text, architecture=TINY):
    (folder / "a.cfg").write_bytes(text.encode())
    return read_anchors(folder / "a.cfg", architecture)


@pytest.mark.parametrize(
    "variant, settings",
    [
        ("csp", ((64, 128, 256, 512, 1024), (2, 8, 8, 4), 2, "full")),
        ("p6", ((64, 128, 256, 384, 512, 640), (3, 7, 7, 3, 3), 3, "reorg")),
    ],
)
def test_released_layouts_are_accepted(shared, tmp_path, variant, settings):
    masks = [range(first, first + 3) for first in range(0, 3 * len(settings[1]) - 3, 3)]
    network = Darknet(*settings, 80, masks)
    assert network.shapes == table_shapes(shared / f"specs/yolor-checkpoints/yolor_{variant}.tsv")
    assert read(tmp_path, network.text, Architecture(variant, True, 255))[:3] == ANCHORS


def test_anchors_follow_the_masks(tmp_path):
    anchors = read(tmp_path, Darknet(masks=((8, 6, 7), (3, 4, 5), (2, 1, 0))).text)
    assert anchors == [[[90, 91], [70, 71], [80, 81]], ANCHORS[1], ANCHORS[0][::-1]]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", " \r\n"),
        TEXT.replace("=", " = ").replace("90,91", "90, 91,  # refitted"),
        TEXT.replace("silu", "swish"),
        TEXT.replace("size=1\nstride=1\npad=1", "size=1\nstride=1\npad=0"),
        TEXT.replace("linear", "logistic").replace("[yolo]", "[yolo]\nnew_coords=1"),
    ],
    ids=["windows", "spaces", "swish", "no padding", "C darknet"],
)
def test_other_spellings_of_the_same_network(tmp_path, text):
    assert read(tmp_path, text) == ANCHORS


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("silu", "mish", r"a.cfg:8: \[convolutional\] has activation=mish where yolor-tiny"),
        ("pad=1\nactivation=linear", "activation=logistic", "activation=logistic"),
        ("stride=2", "stride=1", "stride=1 where yolor-tiny has stride=2"),
        ("pad=1", "pad=0", "pad=0"),
        ("pad=1", "pad=1\ndilation=2", "sets dilation"),
        ("size=13", "size=7", "maxpool7"),
        ("-1, -3, -5, -6", "-6, -5, -3, -1", r"has the input \[\d+, maxpool5"),
        ("from=-3", "from=-2", r"\(6 \+ 5\).* where yolor-tiny has the input \[\(6 \+ 4\)"),
        ("from=-3", "from=400", "Name earlier layers"),
        ("[shift_channels]", "[select_channels]", r"\[select_channels\] is in no released"),
        ("[shift_channels]", "[control_channels]", r"the input \(\d+ \* \d+\) where"),
        ("[yolo]", "[jde]", r"2 \[yolo\] sections, and the weights have 3 levels"),
        ("classes=2", "classes=80", "classes=80 and 3 anchors.* 21 outputs"),
        ("classes=2", "classes=two", "classes=two"),
        ("anchors=", "Anchors=", "lacks anchors="),
        ("mask=3,4,5", "mask=3,4", "every mask must have 3"),
        ("mask=0,1,2", "mask=0,1,9", "count its 9 anchors from 0"),
        ("10,11", "10", "pairs of positive"),
        ("10,11", "10,nan", "pairs of positive"),
        ("[net]", "<html>", "a.cfg:1: '<html>' is neither"),
        ("[net]", "[route]", r"does not start with \[net\]"),
    ],
)
def test_what_we_would_not_reproduce_is_named(tmp_path, old, new, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, TEXT.replace(old, new, 1))


def test_a_garbled_file_is_read_or_refused(tmp_path):
    rng, accepted = random.Random(0), []
    for _ in range(400):
        (tmp_path / "a.cfg").write_bytes(garbled(TEXT.encode(), rng))
        with contextlib.suppress(UserError):
            accepted.append(read_anchors(tmp_path / "a.cfg", TINY))
    assert np.shape(accepted)[1:] == (3, 3, 2) and np.min(accepted) > 0 and len(accepted) < 400
