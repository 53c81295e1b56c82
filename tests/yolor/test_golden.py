"""The networks, decoding, assignment and loss against the reference implementation's numbers."""

from pathlib import Path

import numpy as np
import pytest
import torch

from mmunified.yolor.assigners import Targets
from mmunified.yolor.official.architectures import STEP_COUNTER, identify
from mmunified.yolor.priors import OBJECTNESS, Priors, decode, flatten
from mmunified.yolor.variants import ANCHORS
from models import build, instances
from official_files import golden_image, golden_state, paper_model, table_shapes

RAW = dict(rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "name, variant, total, implicit",
    [
        ("yolov4-csp", None, 52_921_437, 0),
        ("yolov4-csp", "csp-fast", 52_908_989, 0),
        ("yolor-csp", None, 52_923_994, 2_557),
        ("yolov4-csp-x", None, 99_751_053, 0),
        ("yolor-csp-x", None, 99_754_058, 3_005),
        ("yolor-p6", None, 37_265_016, 2_812),
        ("yolor-p6", "p6-paper", 37_270_264, 2_812),
        ("yolor-w6", None, 79_873_400, 3_580),
        ("yolor-w6", "w6-paper", 79_880_952, 3_580),
        ("yolor-e6", None, 115_909_400, 4_220),
        ("yolor-d6", None, 151_782_680, 4_220),
    ],
)
def test_parameter_counts(name, variant, total, implicit):
    with torch.device("meta"):
        model = build(f"yolor/{name}_coco", **({"variant": variant} if variant else {}))
    counts = {key: parameter.numel() for key, parameter in model.named_parameters()}
    assert sum(counts.values()) == total
    assert sum(count for key, count in counts.items() if key.endswith("prior")) == implicit


@pytest.fixture(scope="module")
def arrays(shared):
    return {k: torch.from_numpy(v) for k, v in np.load(shared / "specs/yolor-golden.npz").items()}


def loaded(name, official):
    """The shipped model of that name, with official weights."""
    weights = {
        k: v for k, v in official.items() if not k.endswith(STEP_COUNTER) and "anchor" not in k
    }
    architecture = identify(weights, Path(name))
    anchors = torch.tensor(ANCHORS[architecture.levels]).float()
    model = build(f"yolor/{name}_coco")
    model.load_state_dict(architecture.state_dict(weights, anchors))
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module", params=["yolor_csp", "yolor_p6"])
def case(request, shared, arrays):
    """A model, its raw maps for the golden image, and the arrays that they should give."""
    name = request.param
    shapes = table_shapes(shared / f"specs/yolor-checkpoints/{name}.tsv")
    model = loaded(name.replace("_", "-"), golden_state(shapes))
    expected = {k.removeprefix(f"{name}."): v for k, v in arrays.items() if k.startswith(name)}
    return model, model(golden_image(), mode="tensor")[0], expected


@pytest.fixture
def truth(arrays):
    return instances(arrays["gt_boxes"], arrays["gt_labels"])


def test_raw_outputs(case):
    _, maps, expected = case
    wanted = [expected[key].float() for key in sorted(expected) if key.startswith("raw_p")]
    torch.testing.assert_close(maps, wanted, **RAW)


def test_the_order_of_the_pools_on_a_wide_image(case):
    model, maps, expected = case
    coarsest = model(golden_image(448), mode="tensor")[0][-1]
    torch.testing.assert_close(coarsest, expected[f"wide_raw_p{len(maps) + 2}"].float(), **RAW)


def positions(priors):
    """(P, 4) level, anchor, row and column of each prior."""
    anchor = torch.arange(len(priors.table)) % 3
    return torch.stack([priors.levels, anchor, *priors.table[:, [1, 0]].long().T], dim=1)


def test_decoded_boxes(case):
    model, maps, expected = case
    priors = Priors.of(maps, model.bbox_head.anchors, model.bbox_head.strides)
    order = np.lexsort(positions(priors).numpy().T[::-1])
    predictions = flatten(maps, 3)[0, order]
    boxes, objectness = expected["decoded"].float().view(-1, 5).split(4, dim=1)
    torch.testing.assert_close(decode(predictions, priors.table[order]), boxes, rtol=0, atol=0.5)
    torch.testing.assert_close(predictions[:, OBJECTNESS, None].sigmoid(), objectness, **RAW)


def test_positives(case, truth):
    model, maps, expected = case
    head = model.bbox_head
    priors = Priors.of(maps, head.anchors, head.strides)
    box, prior = head.assigner.assign(flatten(maps, 3), priors, Targets.of([truth]))
    rows = torch.cat([positions(priors)[prior], truth.labels[box, None]], dim=1)
    assert sorted(rows.tolist()) == expected["positives"].tolist()


@pytest.mark.parametrize("array, boxes", [("loss", 5), ("loss_empty", 0)])
def test_losses(case, truth, array, boxes):
    model, maps, expected = case
    losses = model.bbox_head.loss_by_feat(maps, [truth[:boxes]])
    terms = torch.stack([losses[f"loss_{name}"] for name in ("bbox", "obj", "cls")])
    torch.testing.assert_close(terms, expected[array].float(), rtol=1e-4, atol=0)


@pytest.mark.slow
def test_paper_branch_e6(arrays):
    official = paper_model((80, 160, 320, 640, 960, 1280), (3, 7, 7, 3, 3))
    coarsest = loaded("yolor-e6", official.state_dict())(golden_image(448), mode="tensor")[0][-1]
    torch.testing.assert_close(coarsest, arrays["paper_e6.wide_raw_p6"].float(), **RAW)
