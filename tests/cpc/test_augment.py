import cv2
import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF

from mmunified.cpc import operations as ops
from mmunified.cpc.augment import AUTO_AUGMENT, PatchAugmentation, build_augmentation
from mmunified.errors import UserError

BILINEAR = dict(interpolation=TF.InterpolationMode.BILINEAR)
EVERYTHING = dict(
    auto_augment=2, flip=0.5, elastic=0.5, histogram=0.5, colour=0.5, colour_drop=0.2, jitter=0.2
)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randint(20, 220, (3, 3, 12, 12)) / 255


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1, 1)


def affine(image, angle=0.0, translate=(0, 0), shear=(0.0, 0.0)):
    """torchvision's, on a canvas of mid-grey."""
    return TF.affine(image - 0.5, angle, list(translate), 1.0, list(shear), **BILINEAR) + 0.5


def degrees(slope):
    return float(np.degrees(np.arctan(slope)))


def as_bytes(image):
    return (255 * image).round().byte()


@pytest.mark.parametrize(
    "ours, theirs, strengths",
    [
        (ops.brightness, TF.adjust_brightness, (0.1, 1.0, 1.9)),
        (ops.contrast, TF.adjust_contrast, (0.1, 1.0, 1.9)),
        (ops.saturation, TF.adjust_saturation, (0.1, 1.0, 1.9)),
        (ops.sharpness, TF.adjust_sharpness, (0.1, 1.0, 1.9)),
        (ops.solarise, TF.solarize, (0.0, 0.3, 0.9)),
        (ops.posterise, lambda im, bits: TF.posterize(as_bytes(im), int(bits)) / 255, (4, 6.9, 8)),
        (ops.rotate, lambda im, angle: affine(im, angle=-angle), (-30, 0, 11)),
        (ops.shear_x, lambda im, s: affine(im, shear=(degrees(s), 0.0)), (-0.3, 0, 0.1)),
        (ops.shear_y, lambda im, s: affine(im, shear=(0.0, degrees(s))), (-0.3, 0, 0.1)),
        (ops.translate_x, lambda im, s: affine(im, translate=(12 * s, 0)), (-0.3, 0, 0.25)),
        (ops.translate_y, lambda im, s: affine(im, translate=(0, 12 * s)), (-0.3, 0, 0.25)),
    ],
)
def test_operations_equal_torchvisions(ours, theirs, strengths, x):
    wanted = torch.stack([theirs(*pair) for pair in zip(x, strengths, strict=True)])
    torch.testing.assert_close(ours(x, column(*strengths)), wanted, atol=2e-4, rtol=0)


def test_histogram_operations_equal_their_references(x):
    x[0, 1] = 0.4  # A flat channel stays as it is.
    torch.testing.assert_close(ops.auto_contrast(x), TF.autocontrast(x))
    planes = [cv2.equalizeHist(plane) for plane in as_bytes(x).flatten(0, 1).numpy()]
    wanted = torch.tensor(np.stack(planes)).view_as(x) / 255
    torch.testing.assert_close(ops.equalise(x), wanted, atol=0.51 / 255, rtol=0)

    rises = torch.tensor([1.0, 3.0, 2.0, 2.0]).expand(3, 3, 4)
    curve = np.interp(x, np.linspace(0, 1, 5), [0, 1 / 8, 4 / 8, 6 / 8, 1])
    torch.testing.assert_close(ops.remap(x, rises), torch.tensor(curve).float())


def test_colour_distortion_has_inceptions_four_parts(x):
    x = 0.4 + 0.2 * x  # so that nothing is clipped
    zero, one = column(0, 0, 0), column(1, 1, 1)
    close = dict(atol=1e-4, rtol=0)
    torch.testing.assert_close(ops.distort_colour(x, zero + 0.1, one, zero, one), x + 0.1, **close)
    saturated = ops.distort_colour(x, zero, 1.5 * one, zero, one)
    torch.testing.assert_close(saturated, TF.adjust_saturation(x, 1.5), **close)
    opposite = ops.distort_colour(x, zero, one, zero + 0.5, one)
    torch.testing.assert_close(opposite, 2 * ops.luma(x) - x, **close)
    means = x.mean((2, 3), keepdim=True)
    torch.testing.assert_close(ops.distort_colour(x, zero, one, zero, 0.5 * one), (x + means) / 2)


def test_elastic_deformation_and_zoom_move_pixels_as_asked(x):
    knots = torch.zeros(3, 2, 4, 4)
    knots[:, 0] = 0.25
    moved = ops.deform(x, knots, torch.zeros(3, 2, 1, 1))
    torch.testing.assert_close(moved[..., :9], x[..., 3:])
    assert moved[..., 9:].allclose(torch.tensor(0.5), atol=1e-5)
    zoomed = ops.zoom(x, torch.full((3, 2, 1, 1), 0.5), torch.ones(3, 2, 1, 1))
    wanted = TF.resize(x[..., 6:, 6:], [12, 12])
    torch.testing.assert_close(zoomed[..., 1:-1, 1:-1], wanted[..., 1:-1, 1:-1])


def test_jitter_pads_a_random_part_back(x):
    places = set()
    for patch in PatchAugmentation(jitter=1 / 3)(x[:1].expand(300, -1, -1, -1)):
        parts = x[0].unfold(1, 8, 1).unfold(2, 8, 1).movedim(0, 2)
        (place,) = (parts == patch[:, 2:10, 2:10]).flatten(2).all(2).nonzero().tolist()
        places.add(tuple(place))
        assert (patch == 0.5).sum() == 3 * (144 - 64)
    assert len(places) == 25


def test_colour_dropping_keeps_one_channel(x):
    dropped = PatchAugmentation(colour_drop=1, grey=1)(x[:1].expand(300, -1, -1, -1))
    kept = (dropped[:, :, None] - x[0]).abs().amax((1, 3, 4)) < 1e-5  # (patches, channels)
    assert (kept.sum(1) == 1).all() and kept.sum(0).min() > 70


@pytest.mark.parametrize("step", ["flip", "elastic", "histogram", "colour", "colour_drop", "grey"])
def test_each_patch_draws_a_step_with_its_probability(step, x):
    copies = x[:1].expand(2000, -1, -1, -1)
    changed = (PatchAugmentation(**{step: 0.2})(copies) != copies).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(0.2, abs=0.03)


def test_copies_of_a_patch_get_different_draws(x):
    results = build_augmentation("v2")(x[:1].expand(200, -1, -1, -1))
    assert len(results.unique(dim=0)) > 195 and len(AUTO_AUGMENT) == 15


@pytest.mark.parametrize("seed", range(8))
def test_no_patch_reaches_another_and_values_stay_in_range(seed):
    torch.manual_seed(seed)
    side = int(torch.randint(2, 20, ()))
    patches = torch.rand(64, 3, side, side)
    patches[1], patches[2] = 0, 1
    others = torch.cat([patches[:32], torch.rand(32, 3, side, side)])
    results = []
    for batch in (patches, others):
        torch.manual_seed(seed)
        results.append(build_augmentation(**EVERYTHING)(batch))
    assert torch.equal(results[0][:32], results[1][:32])
    assert results[0].min() >= -1e-6 and results[0].max() <= 1 + 1e-6


@pytest.mark.parametrize(
    "settings, message",
    [(dict(recipe="v3"), "'v2'"), (dict(color=1), "'colour'"), (dict(grey=25), "between 0 and 1")],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        build_augmentation(**settings)
