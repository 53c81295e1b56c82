"""The operators, modellings and the pointwise layer, against the paper's formulas."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mmunified.errors import UserError
from mmunified.implicit import ImplicitKnowledge, ImplicitPointwise
from mmunified.implicit.knowledge import OPERATORS
from mmunified.implicit.modelling import MODELLINGS

MODELLED = [dict(modelling=name) for name in MODELLINGS] + [dict(modelling="network", depth=3)]
every_modelling = pytest.mark.parametrize(
    "modelled", MODELLED, ids=lambda settings: "-".join(map(str, settings.values()))
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def reference_g(knowledge, modelling, depth=1):
    p = dict(knowledge.model.named_parameters())
    if modelling == "vector":
        return p["prior"]
    if modelling == "network":
        z = p["prior"]
        for layer in range(depth):
            z = F.silu(z) if layer else z
            z = F.linear(z, p[f"layers.{2 * layer}.weight"], p[f"layers.{2 * layer}.bias"])
        return z
    basis, c = p["basis"], p["coefficients"]
    if modelling == "non_negative":
        basis, c = basis.abs(), c.abs()
    if modelling == "sparse":
        kept = c.abs() >= c.abs().sort().values[-max(1, round(len(c) / 8))]
        c = c + (c * kept - c).detach()
    return basis.T @ c + p["bias"]


def combine(operator, x, g):
    g = g[None, :, None, None].expand_as(x)
    return {"add": x + g, "multiply": x * g, "concatenate": torch.cat([g, x], 1)}[operator]


@every_modelling
@pytest.mark.parametrize("operator", OPERATORS)
def test_operators(operator, modelled):
    knowledge, x = ImplicitKnowledge(8, operator, std=0.3, **modelled), torch.randn(2, 8, 3, 4)
    assert_close(knowledge(x), combine(operator, x, reference_g(knowledge, **modelled)))


@every_modelling
@pytest.mark.parametrize("operator, neutral", [("add", 0.0), ("multiply", 1.0)])
def test_start(operator, neutral, modelled):
    g = ImplicitKnowledge(256, operator, **modelled).value().detach()
    assert g.mean() == pytest.approx(neutral, abs=0.005)
    assert g.std() == pytest.approx(0.02, rel=0.2)

    knowledge = ImplicitKnowledge(8, operator, std=0, **modelled)
    assert_close(knowledge.value(), torch.full((8,), neutral))
    target = neutral + 0.1 * torch.randn(8)
    optimizer = torch.optim.SGD(knowledge.parameters(), lr=0.02)
    for _ in range(150):
        optimizer.zero_grad()
        (knowledge.value() - target).square().sum().backward()
        optimizer.step()
    assert (knowledge.value() - target).norm() < 0.5 * (neutral - target).norm()


@every_modelling
@pytest.mark.parametrize("align", [None, *OPERATORS])
@pytest.mark.parametrize("refine", [None, "add", "multiply"])
def test_pointwise_equals_acting_on_the_maps(align, refine, modelled):
    for align_each, refine_each, outputs in itertools.product(*[(False, True)] * 2, (None, (2, 3))):
        layer = ImplicitPointwise(
            4,
            15,
            align and dict(operator=align, per_anchor=align_each, std=0.3, **modelled),
            refine and dict(operator=refine, per_anchor=refine_each, std=0.3, **modelled),
            num_anchors=3,
            refined_outputs=outputs,
        ).double()
        x = torch.randn(2, 4, 3, 2, dtype=torch.double, requires_grad=True)
        channels = []
        for anchor in range(3):
            seen, rows = x, slice(5 * anchor, 5 * anchor + 5)
            if align:
                g = reference_g(layer.align, **modelled)
                seen = combine(align, x, g.chunk(3)[anchor] if align_each else g)
            own = list(F.conv2d(seen, layer.conv.weight[rows], layer.conv.bias[rows]).split(1, 1))
            if refine:
                g = reference_g(layer.refine, **modelled)
                g = g.chunk(3)[anchor] if refine_each else g
                for value, output in zip(g.split(1), outputs or range(5), strict=True):
                    own[output] = combine(refine, own[output], value)
            channels += own
        expected, sources = torch.cat(channels, 1), [x, *layer.parameters()]
        upstream = torch.randn_like(expected)
        assert_close(layer(x), expected)
        assert_close(layer.folded()(x), expected)
        assert_close(*(torch.autograd.grad(y, sources, upstream) for y in (layer(x), expected)))


@every_modelling
def test_g_keeps_its_precision_under_autocast(modelled):
    knowledge = ImplicitKnowledge(8, "multiply", **modelled)
    with torch.autocast("cpu", torch.bfloat16):
        g = knowledge.value()
    assert g.equal(knowledge.value())


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(align=dict(operator="mul")), "'multiply'"),
        (dict(align=dict(modelling="mlp")), "'network'"),
        (dict(align=dict(depth=2)), "'depth' is unknown"),
        (dict(refine=dict(operator="concatenate")), "cannot concatenate"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(UserError, match=message):
        ImplicitPointwise(4, 4, **settings)
