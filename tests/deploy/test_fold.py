"""Folding small networks: the outputs stay, and only what cannot fold is left."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule, ConvWS2d
from torch import nn
from torch.testing import assert_close

from implicit.stock import as_if_trained, knowledge_in
from mmunified.deploy.fold import fold
from mmunified.deploy.fold_affine import Affine
from mmunified.errors import UserError
from mmunified.implicit import ImplicitKnowledge, ImplicitPointwise
from mmunified.implicit.in_turn import InTurn
from mmunified.implicit.knowledge import OPERATORS
from mmunified.implicit.modelling import MODELLINGS
from mmunified.implicit.neck import ProjectedConcatenation

C = 4
CONVS = {
    "pointwise": dict(kernel_size=1),
    "unpadded": dict(kernel_size=3, stride=2, bias=False),
    "padded": dict(kernel_size=3, padding=1),
    "padded-sideways": dict(kernel_size=(1, 3), padding=(0, 1)),
    "same": dict(kernel_size=3, padding="same", dilation=2),
    "reflected": dict(kernel_size=3, padding=1, padding_mode="reflect"),
    "grouped": dict(kernel_size=3, groups=2),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Wired(nn.Module):
    def __init__(self, wiring, **modules):
        super().__init__()
        self.wiring, self.parts = wiring, nn.ModuleDict(modules)

    def forward(self, x):
        return self.wiring(x, **self.parts)


def conv(inputs=C, **settings):
    return nn.Conv2d(inputs, C, **(settings or CONVS["pointwise"]))


def left_after_folding(model, shape=(2, C, 7, 6)):
    """Checks the outputs on new input, and counts the constants and BatchNorms that remain."""
    model, x = as_if_trained(model.double()), torch.randn(shape, dtype=torch.double)
    with torch.no_grad():
        expected = model(x.clone())
        fold(model, torch.zeros_like(x[:1]))
        assert_close(model(x.clone()), expected, atol=1e-12, rtol=1e-12)
    assert not knowledge_in(model)
    return sum(isinstance(m, Affine | nn.BatchNorm1d | nn.BatchNorm2d) for m in model.modules())


@pytest.mark.parametrize("modelling", MODELLINGS)
@pytest.mark.parametrize("operator", OPERATORS)
def test_knowledge_in_every_position(operator, modelling):
    for kind, settings in CONVS.items():

        def left(*parts):
            return left_after_folding(nn.Sequential(*parts))

        g, joins = ImplicitKnowledge(C, operator, modelling), operator == "concatenate"
        padded = kind in ("padded", "padded-sideways", "same")
        stays = (padded and operator != "multiply") or (joins and kind == "grouped")
        assert left(g, conv(2 * C if joins else C, **settings), nn.BatchNorm2d(C)) == stays, kind
        assert left(conv(**settings), g) == joins, kind
        assert left(conv(**settings), nn.BatchNorm2d(C), g) == joins, kind
        assert left(conv(**settings), nn.SiLU(), g) == 1, kind


@pytest.mark.parametrize("kind", CONVS)
def test_projected_concatenation(kind):
    g = ProjectedConcatenation(C, operator="concatenate")
    assert left_after_folding(nn.Sequential(conv(**CONVS[kind]), g)) == (kind == "grouped")
    stays = kind not in ("pointwise", "unpadded", "reflected")
    assert left_after_folding(nn.Sequential(g, conv(**CONVS[kind]))) == stays


def test_pointwise_on_pooled_features():
    for align, refine in itertools.product(OPERATORS, ("add", "multiply")):
        layer = ImplicitPointwise(C, 3, dict(operator=align), dict(operator=refine))
        assert left_after_folding(nn.Sequential(nn.AdaptiveAvgPool2d(1), layer)) == 0


@pytest.mark.parametrize("operator", OPERATORS)
def test_linear_layers(operator):
    width = 2 * C if operator == "concatenate" else C
    parts = ImplicitKnowledge(C, operator), nn.Linear(width, C), nn.BatchNorm1d(C, affine=False)
    assert left_after_folding(nn.Sequential(*parts), (3, C)) == 0


def test_a_linear_layer_on_another_axis_stays():
    assert left_after_folding(nn.Sequential(nn.Linear(C, C), nn.BatchNorm1d(C)), (3, C, C)) == 1


def test_chains_fold_link_by_link():
    def chain():
        return ImplicitKnowledge(C, "add"), nn.BatchNorm2d(C), ImplicitKnowledge(C, "multiply")

    assert left_after_folding(nn.Sequential(*chain(), conv(), *chain())) == 0


def overwrite_before_reading(x, a, b, norm):
    normalised = norm(x)
    x.relu_()
    return a(normalised)


@pytest.mark.parametrize(
    "wiring, left",
    [
        (lambda x, a, b, norm: norm(y := a(x)) + y, 1),
        (lambda x, a, b, norm: (norm(y := a(x)), y), 1),
        (lambda x, a, b, norm: norm(y := a(x)) + y[:, :1], 1),
        (lambda x, a, b, norm: norm(a(x).relu_()), 1),
        (lambda x, a, b, norm: norm(a(x)) + F.conv2d(x, a.weight), 1),
        (lambda x, a, b, norm: norm(a(x)) * norm.weight.sum(), 1),
        (lambda x, a, b, norm: a(y := norm(x)) + y, 1),
        (overwrite_before_reading, 1),
        (lambda x, a, b, norm: norm(torch.cat([a(x), b(x)], dim=2)), 1),
        (lambda x, a, b, norm: norm(y := a(x)).relu_() * y.shape[1], 0),
        (lambda x, a, b, norm: a(y := norm(x)) + b(y), 0),
        (lambda x, a, b, norm: norm(a(x)) + norm(b(x)), 0),
        (lambda x, a, b, norm: norm(a(x)) + a(x), 0),
        (lambda x, a, b, norm: norm(a(x)) + norm(x.relu()), 1),
    ],
)
def test_several_readers_and_several_calls(wiring, left):
    assert left_after_folding(Wired(wiring, a=conv(), b=conv(), norm=nn.BatchNorm2d(C))) == left


def test_joint_batch_norm_folds_into_the_bare_half():
    def joint(activate):
        return Wired(
            lambda x, a, b, norm: norm(torch.cat([activate(a(x)), b(x)], dim=1)),
            a=conv(),
            b=conv(),
            norm=nn.BatchNorm2d(2 * C),
        )

    assert left_after_folding(joint(lambda x: x)) == 0
    assert left_after_folding(model := joint(F.silu)) == 1
    assert (model.parts.norm.scale == 1).tolist() == [False] * C + [True] * C


def test_a_shared_layer_is_copied_only_where_the_levels_differ():
    same = Wired(lambda x, a, n: [n(a(x)), n(a(-x))], a=conv(), n=nn.BatchNorm2d(C))
    assert left_after_folding(same) == 0 and type(same.parts.a) is nn.Conv2d
    norms = dict(m=nn.BatchNorm2d(C), n=nn.BatchNorm2d(C))
    differing = Wired(lambda x, a, m, n: [m(a(x)), n(a(-x))], a=conv(), **norms)
    assert left_after_folding(differing) == 0 and len(differing.parts.a) == 2


def test_threads_take_their_own_turns():
    turns, barrier = InTurn([nn.ReLU(), nn.Identity()], nn.Identity()), Barrier(2)

    def one_pass(x):
        first = turns(x)
        barrier.wait()
        return [first.item(), turns(x).item()]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(one_pass, -torch.ones(2))) == [[0, -1]] * 2


def test_layers_that_do_more_than_convolve_stay():
    assert left_after_folding(nn.Sequential(ConvWS2d(C, C, 3), nn.BatchNorm2d(C))) == 1
    fused = ConvModule(C, C, 1, norm_cfg=dict(type="BN"), act_cfg=None, efficient_conv_bn_eval=True)
    assert left_after_folding(nn.Sequential(fused, ImplicitKnowledge(C, "multiply"))) == 2


def test_training_mode_is_refused():
    with pytest.raises(UserError, match="eval"):
        fold(nn.Sequential(conv()))


def test_a_model_that_needs_other_inputs_still_works():
    model = nn.Sequential(ImplicitKnowledge(C), conv(), nn.BatchNorm2d(C)).eval()
    expected = model(x := torch.randn(1, C, 2, 2))
    with pytest.warns(UserWarning, match="BatchNorm was not folded"):
        assert_close(fold(model)(x), expected)
