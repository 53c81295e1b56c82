from pathlib import Path

import pytest
import torch

from mmunified.errors import UserError
from mmunified.yolor.official.architectures import STEP_COUNTER, Architecture, identify
from official_files import Darknet, table_shapes


def weights(shapes):
    return {k: torch.empty(v, device="meta") for k, v in shapes.items() if STEP_COUNTER not in k}


@pytest.mark.parametrize("variant", ["csp", "csp-x", "p6", "w6"])
def test_released_files_have_exactly_our_keys(shared, variant):
    table = shared / f"specs/yolor-checkpoints/yolor_{variant.replace('-', '_')}.tsv"
    assert identify(weights(table_shapes(table)), table) == Architecture(variant, True, 255)


def test_the_baseline_is_told_from_yolor():
    network = Darknet((64, 128, 256, 512, 1024), (2, 8, 8, 4), 2, "full", 80, implicit=False)
    assert identify(weights(network.shapes), Path("a.pt")) == Architecture("csp", False, 255)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"module_list.1.Conv2d.weight": None}, r"1 missing \(module_list.1.Conv2d.weight\)"),
        ({"module_list.900.w": (2,)}, r"1 unexpected \(module_list.900.w\)"),
        ({"module_list.0.Conv2d.weight": (16, 1, 3, 3)}, r"\[16, 1, 3, 3\] and not \[16, 3, 3, 3"),
    ],
)
def test_a_single_misfit_is_named(change, cause):
    shapes = {k: v for k, v in (Darknet().shapes | change).items() if v is not None}
    with pytest.raises(UserError, match=f"a.pt has an unknown architecture.*yolor-tiny.*{cause}"):
        identify(weights(shapes), Path("a.pt"))
