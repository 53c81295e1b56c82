import math

import pytest
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.optim import build_optim_wrapper
from torch import nn

from mmunified.cpc.batch_norm import ReferenceStatistics, recompute_statistics
from mmunified.cpc.few_labels import Classifier, FewLabelRecipe
from mmunified.cpc.grid import PatchGrid
from mmunified.cpc.head import TURNS, ContextNetwork, CPCHead, info_nce, spread
from mmunified.cpc.steps import load_batches
from mmunified.errors import UserError
from models import build, config

LITE = "cpc/cpc-lite_cifar10"
BACKBONES = {
    "layer norm": dict(type="CPCResNet", variant="lite"),
    "batch norm": dict(type="CPCResNet", variant="lite", norm="batch"),
    "mmdet": dict(
        type="ResNet",
        depth=18,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(1,),
        norm_eval=False,
        norm_cfg=dict(type="SyncBN"),
        zero_init_residual=False,
    ),
    "timm": dict(type="TimmBackbone", model_name="test_efficientnet"),  # subclasses BatchNorm
}


def with_backbone(name):
    grid = dict(span=64, patch=32)
    return build(LITE, backbone={"_delete_": True, **BACKBONES[name]}, grid=grid)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_published_geometry():
    v1, v2 = PatchGrid(260, 64), PatchGrid(260, 80)
    assert (v1.stride, v1.cells, v1.span, v1.offsets[0]) == (32, 7, 256, 2)
    assert (v2.stride, v2.cells, v2.span, v2.offsets[0]) == (36, 6, 260, 3)
    image = torch.rand(2, 3, 300, 300)
    patches = v2.cut(image).view(2, 6, 6, 3, 80, 80)
    assert torch.equal(patches[1, 4, 2], image[1, :, 20 + 144 :, 20 + 72 :][:, :80, :80])


@pytest.mark.parametrize("seed", range(20))
def test_a_target_shares_no_pixel_with_its_context(seed):
    torch.manual_seed(seed)
    patch = int(torch.randint(2, 20, ()))
    stride = int(torch.randint(1, patch + 3, ())) if seed % 2 else None
    grid = PatchGrid(int(torch.randint(3 * patch + 2, 70, ())), patch, stride)
    numbered = torch.arange(70 * 75).view(1, 1, 70, 75)
    rows = grid.cut(numbered, randomly=True).view(grid.cells, -1)
    first = grid.offsets[0]
    for row in range(grid.cells - first):
        assert not torch.isin(rows[row + first :], rows[: row + 1]).any()
    assert torch.isin(rows[first - 1], rows[0]).any()  # No safe offset is skipped.


@pytest.mark.parametrize("grid", [(32, 20), (32, 0), (32, 16, 12), (32, 16, 0)])
def test_a_grid_that_must_leak_is_refused(grid):
    with pytest.raises(UserError, match="span"):
        PatchGrid(*grid)


@pytest.mark.parametrize("name", BACKBONES)
def test_a_latent_depends_on_its_own_patch_alone(name):
    model = with_backbone(name).train()
    patches = torch.rand(18, 3, 32, 32)
    changed = patches.clone()
    changed[13] = torch.rand(3, 32, 32)
    differs = (model.encode(patches) != model.encode(changed)).any(1)
    assert differs.flatten().nonzero().tolist() == [[13]]


def test_the_first_steps_reference_is_of_real_patches():
    model, seen = with_backbone("batch norm").train(), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][-32:]))
    model.loss(0.8 + 0.1 * torch.rand(2, 3, 64, 64))
    assert not torch.allclose(seen[0], model.reference / 255)  # another draw than the step's own
    assert seen[0].mean() > 0.6  # That of noise is 0.5.


def test_weight_standardisation_keeps_its_layout():
    standardised = dict(conv_cfg=dict(type="ConvWS"), norm_cfg=dict(type="GN", num_groups=2))
    model = build(LITE, backbone={"_delete_": True, **BACKBONES["mmdet"], **standardised})
    assert model.loss(torch.rand(2, 3, 32, 32))["loss_infonce"].isfinite()


def test_ordinary_batch_norm_would_leak():
    model, patches = with_backbone("batch norm").train(), torch.rand(9, 3, 32, 32)
    before = model.embed(patches)
    patches[0] = 0
    assert (model.embed(patches) != before).any(1).all()


def test_reference_statistics_are_batch_norm_on_the_reference():
    torch.manual_seed(0)
    ours, theirs, x = nn.BatchNorm2d(4, momentum=1), nn.BatchNorm2d(4), torch.randn(6, 4, 3, 3)
    for layer in (ours, theirs):
        layer.weight.data, layer.bias.data = torch.arange(1.0, 5), torch.arange(4.0)
    x.requires_grad_()
    with ReferenceStatistics(2):
        found = ours(x)
    wanted, weights = theirs(x[4:]), torch.randn(2, 4, 3, 3)
    torch.testing.assert_close(found[4:], wanted)
    gradients = [torch.autograd.grad((y * weights).sum(), x) for y in (found[4:], wanted)]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(found[:4], ours.eval()(x[:4]))


def test_recomputed_statistics_are_the_mean_over_batches():
    layer, batches = nn.BatchNorm2d(2), 3 + 2 * torch.randn(5, 8, 2, 4, 4)
    recompute_statistics(layer, batches)
    torch.testing.assert_close(layer.running_mean, batches.mean((0, 1, 3, 4)))
    torch.testing.assert_close(layer.running_var, batches.var((1, 3, 4)).mean(0))
    assert layer.momentum == 0.1


@pytest.mark.parametrize(
    "direction, before",
    [
        ("down", lambda i, j, u, v: i - u),
        ("up", lambda i, j, u, v: u - i),
        ("right", lambda i, j, u, v: j - v),
        ("left", lambda i, j, u, v: v - j),
    ],
)
def test_a_prediction_sees_exactly_the_cells_an_offset_before_its_target(direction, before):
    torch.manual_seed(0)
    head = CPCHead(8, 5, range(2, 5), 3, [direction], context_width=32, target_width=4)
    latents = (1 + torch.rand(2, 8, 5, 5)).requires_grad_()
    predictions, targets = head(latents)
    offsets = [2] * 15 + [3] * 10 + [4] * 5

    def seen(output):
        (gradient,) = torch.autograd.grad(output.sum(), latents, retain_graph=True)
        assert not gradient[1].any()
        return {tuple(cell) for cell in gradient[0].ne(0).any(0).nonzero().tolist()}

    for prediction, cell, offset in zip(predictions[0, 0], head.positives, offsets, strict=True):
        (target,) = seen(targets[0, 0, cell])
        cells = [(u, v) for u in range(5) for v in range(5)]
        assert seen(prediction) == {cell for cell in cells if before(*target, *cell) >= offset}


def plain_loss(head, latents):
    """The paper's formula, one prediction at a time."""
    total, cells = 0, latents.shape[2]
    for name, module in head.directions.items():
        grid = TURNS[name](latents)
        context, targets = module.context(grid).movedim(1, -1), module.target(grid.movedim(1, -1))
        for offset, predictor in zip(head.offsets, module.predictors, strict=True):
            terms = []
            for b, i, j in torch.ones(len(grid), cells - offset, cells).nonzero():
                scores = (targets @ (0.1 * predictor(context[b, i, j]))).exp()
                terms.append(-(scores[b, i + offset, j] / scores.sum()).log())
            total = total + torch.stack(terms).mean()
    return total


@pytest.mark.legacy
def test_loss_and_gradient_equal_the_formula():
    torch.manual_seed(0)
    head = CPCHead(8, 4, range(2, 4), num_offsets=5, context_width=4, context_blocks=2)
    latents = (3 * torch.randn(3, 8, 4, 4)).requires_grad_()
    losses = head.loss(latents)["loss_infonce"], plain_loss(head, latents)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, latents) for loss in losses))


def test_true_targets_rank_first_among_gathered_ones():
    targets = torch.eye(4 * 9).view(1, 4, 9, -1)
    positives = torch.arange(6, 9)
    own = 20 * targets[:, 2:, positives]
    losses, hits = info_nce(own, targets, positives, first_image=2)
    assert hits.all() and losses.max() < 1e-6
    assert not info_nce(own, targets, positives)[1].any()


def test_collapse_shows_in_the_loss_and_the_spread():
    head = CPCHead(8, 3, range(2, 3), directions="down")
    assert head.loss(torch.ones(4, 8, 3, 3))["loss_infonce"].item() == pytest.approx(math.log(36))
    assert spread(torch.ones(50, 64)) < 1e-6
    assert spread(torch.randn(2000, 64)) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_infonce_is_computed_in_full_precision(dtype):
    torch.manual_seed(0)
    predictions, targets = (300 * torch.randn(1, 4, n, 64).to(dtype) for n in (3, 9))
    with torch.autocast("cpu", dtype):  # The scores overflow float16.
        found, _ = info_nce(predictions, targets, torch.arange(6, 9))
    scores = predictions.double().view(12, 64) @ targets.double().view(36, 64).T
    labels = torch.arange(36).view(4, 9)[:, 6:].flatten()
    wanted = F.cross_entropy(scores, labels, reduction="none")
    torch.testing.assert_close(found.flatten(), wanted.float(), rtol=1e-4, atol=1)


def test_published_sizes():
    with torch.device("meta"):
        v2, v1 = build("cpc/cpc-resnet161_imagenet"), build("cpc/cpc-v1_imagenet")
        classifier = Classifier(v2, 1000, FewLabelRecipe(**v2.probe_cfg))
        assert v2.extract_feat(torch.empty(1, 3, 80, 80)).shape == (1, 4096, 5, 5)
        assert count(ContextNetwork(4096, 256, 5)) == 12_148_480
    assert count(v2.backbone) == pytest.approx(303.7e6, abs=0.1e6)
    assert count(v1.backbone) == pytest.approx(27.5e6, abs=0.1e6)
    assert count(classifier.head[0]) == pytest.approx(196e6, abs=0.5e6)
    assert (v2.head.offsets, len(v2.head.positives), v1.head.offsets) == ([3], 18, [2, 3, 4, 5])


def test_the_ladder_leads_from_v1_to_v2():
    ladder = dict(
        backbone__variant="resnet161",
        backbone__norm="layer",
        head__directions=["down", "up", "right", "left"],
        augment__colour_drop=1,
        grid__patch=80,
        augment__recipe="v2",
    )
    with torch.device("meta"):
        top, v2 = build("cpc/cpc-v1_imagenet", **ladder), build("cpc/cpc-resnet161_imagenet")
    assert str(top.backbone) == str(v2.backbone) and vars(top.grid) == vars(v2.grid)
    assert list(top.head.directions) == list(v2.head.directions)
    assert vars(top.augment) == vars(v2.augment) | {"colour_drop": 1}


def test_augmentation_sees_rgb_pixels_under_any_normalisation():
    images = torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)
    for settings in (
        dict(mean=[100, 110, 120], std=[50, 60, 70]),
        dict(mean=None, std=None, bgr_to_rgb=False),
    ):
        model = build(LITE, data_preprocessor=settings)
        inputs = model.data_preprocessor({"inputs": images})["inputs"]
        torch.testing.assert_close(model.to_pixels(inputs), images.flip(1) / 255)
        torch.testing.assert_close(model.from_pixels(images.flip(1) / 255), inputs)


@pytest.mark.legacy
@pytest.mark.parametrize("name", ["layer norm", "mmdet"])
def test_every_parameter_learns(name):
    model = with_backbone(name)
    before = [parameter.clone() for parameter in model.parameters()]
    wrapper = build_optim_wrapper(model, config(LITE).optim_wrapper)
    logged = model.train_step({"inputs": torch.randint(256, (2, 3, 70, 64))}, wrapper)
    assert logged.keys() == {"loss", "loss_infonce", "infonce_accuracy", "spread"}
    assert logged["loss"] == logged["loss_infonce"]
    unchanged = [
        key
        for (key, new), old in zip(model.named_parameters(), before, strict=True)
        if torch.equal(new, old) and not key.endswith("target.bias")  # It shifts all scores alike.
    ]
    assert not unchanged


def test_an_embedding_is_the_mean_feature_at_any_size():
    model, images = MODELS.build(config(LITE).model).eval(), torch.rand(2, 3, 50, 41)
    torch.testing.assert_close(model(images), model.backbone(images)[0].mean((2, 3)))


def test_workers_take_a_function_that_cannot_be_pickled():
    assert list(load_batches(lambda step: step**2, range(2, 5), workers=1)) == [4, 9, 16]
