import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from mmdet.structures.bbox import bbox2roi
from pycocotools import mask as coco

from mmunified.errors import UserError
from mmunified.rcnn import roi_head, views
from mmunified.rcnn.detections import localise
from models import config, random_boxes, sample
from regions import HEAD, LITE, picture, small, with_proposals

pytestmark = pytest.mark.usefixtures("no_gradients")
BOXES = random_boxes(torch.Generator().manual_seed(0), 60, 96, 128)
EVERYTHING = dict(score_thr=0, nms=dict(type="nms", iou_threshold=1.0), max_per_img=1000)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def detect(model, proposals=BOXES, image=None, **settings):
    model.test_cfg.rcnn.update(settings)
    image = picture() if image is None else image
    return model.predict(image, [with_proposals(*image.shape[2:], proposals)])[0].pred_instances


def scored(model, image, proposals=BOXES):
    return model.roi_head.score(model.extract_feat(image), proposals)


def assert_are_all_of(found, scores, boxes):
    ranked, order = scores[:, :-1].flatten().sort(descending=True)
    boxes = torchvision.ops.clip_boxes_to_image(boxes, (96, 128)).flatten(0, 1)[order]
    torch.testing.assert_close((found.scores, found.bboxes), (ranked, boxes), atol=1e-4, rtol=1e-4)


@pytest.mark.legacy
def test_plain_detections_are_those_of_mmdets_roi_head(monkeypatch):
    monkeypatch.setattr(roi_head, "_CHUNK", 16)
    model, one = small(), with_proposals(96, 128, BOXES)
    one.set_metainfo(dict(scale_factor=(0.5, 0.25)))
    (wanted,) = model.roi_head.predict(model.extract_feat(picture()), [one.proposals], [one], True)
    found = model.predict(picture(), [one])[0].pred_instances
    assert len(found) > 20
    torch.testing.assert_close(found.to_dict(), wanted.to_dict(), atol=1e-4, rtol=1e-4)


def test_an_image_is_not_changed_by_its_batch():
    model, images = small(), F.pad(picture(), (0, 32, 0, 32), value=1).repeat(2, 1, 1, 1)
    found = model.predict(images, [sample(128, 160), sample(96, 128)])[1].pred_instances
    wanted = model.predict(picture(), [sample(96, 128)])[0].pred_instances
    assert len(wanted) and torch.equal(found.bboxes, wanted.bboxes)


def test_flip_averages_with_the_mirrored_image():
    def mirror(boxes):
        return boxes[..., [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]) + torch.tensor([128, 0] * 2)

    model = small()
    scores, boxes = scored(model, picture())
    other_scores, other_boxes = scored(model, picture().flip(3), mirror(BOXES))
    found = detect(model, flip=True, **EVERYTHING)
    assert_are_all_of(found, (scores + other_scores) / 2, (boxes + mirror(other_boxes)) / 2)


def test_an_ensemble_averages_its_members():
    narrow = {f"{HEAD}__fc_out_channels": 16, f"{HEAD}__num_classes": 3}
    member = config(LITE, **{f"model__{key}": value for key, value in narrow.items()}).model
    model = small(ensemble=[member])
    pairs = zip(scored(model, picture()), scored(model.ensemble[0], picture()), strict=True)
    assert_are_all_of(detect(model, **EVERYTHING), *((a + b) / 2 for a, b in pairs))


def test_the_pyramid_scores_each_proposal_at_the_scale_nearest_224_pixels():
    model, sides = small(), (96, 384, 960)
    factors = [1, 4, 800 / 128]  # The last is held back by the long side.
    levels = [
        scored(
            model,
            F.interpolate(picture(), (round(96 * f), round(128 * f)), mode="bilinear"),
            BOXES * f,
        )
        for f in factors
    ]
    chosen = [
        int(np.argmin([abs(area * f * f - 224**2) for f in factors]))
        for area in torchvision.ops.box_area(BOXES).tolist()
    ]
    assert len(set(chosen)) == 3
    scores = torch.stack([levels[n][0][row] for row, n in enumerate(chosen)])
    boxes = torch.stack([levels[n][1][row] / factors[n] for row, n in enumerate(chosen)])
    found = detect(model, pyramid=dict(short_sides=sides, max_long_side=800), **EVERYTHING)
    assert_are_all_of(found, scores, boxes)


def test_fractional_pooling_moves_the_grid_by_under_half_a_bin_and_keeps_the_boxes():
    seen = []

    def scorer(proposals):
        seen.append(proposals)
        return torch.full((1, 2), float(len(seen))), proposals[:, None]

    box = torch.tensor([[10, 20, 80, 160.0]])
    scores, boxes = views.fractional(scorer, 5, bins=7)(box)
    shifts = (torch.cat(seen) - box) / torch.tensor([10, 20] * 2)
    assert scores.tolist() == [[3, 3]] and torch.equal(boxes[0], box)
    assert len(shifts.unique(dim=0)) == 5 and shifts.abs().max() <= 0.5
    torch.testing.assert_close(shifts[:, :2], shifts[:, 2:])


def test_iterative_localisation_follows_the_best_class_and_pools_the_passes():
    def scorer(proposals):
        moves = torch.tensor([1.0, 10])[None, :, None]
        return torch.tensor([[0.1, 0.8, 0.1], [0.2, 0.1, 0.7]]), proposals[:, None] + moves

    start = torch.tensor([[0, 0, 20, 20.0]] * 2)
    scores, boxes = localise(scorer, start, torch.tensor([99] * 4), passes=2, regress=True)
    assert boxes[..., 0].tolist() == [[1, 10], [1, 10], [11, 20], [1, 10]] and len(scores) == 4


def test_box_voting_is_the_score_weighted_mean_of_the_neighbours():
    model, proposals = small(), torch.cat([BOXES, BOXES + 1, BOXES * 1.03])
    plain, voted = detect(model, proposals), detect(model, proposals, box_voting=0.5)
    every = detect(model, proposals, box_voting=None, **EVERYTHING)
    assert torch.equal(plain.scores, voted.scores) and not torch.allclose(
        plain.bboxes, voted.bboxes
    )
    for box, label, found in zip(plain.bboxes, plain.labels, voted.bboxes, strict=True):
        near = torchvision.ops.box_iou(box[None], every.bboxes)[0] > 0.5
        voters = every[near & (every.labels == label)]
        np.testing.assert_allclose(found, np.average(voters.bboxes, 0, voters.scores), atol=1e-3)


@pytest.mark.parametrize(
    "overrides", [{f"{HEAD}__loss_bbox__loss_weight": 0}, {"test_cfg__rcnn__regress": False}]
)
def test_without_regression_the_boxes_are_the_proposals(overrides):
    found = detect(small(**overrides))
    assert len(found) and (found.bboxes[:, None] == BOXES).all(2).any(1).all()


def test_detections_keep_their_proposals_masks():
    bitmaps = np.zeros((96, 128, len(BOXES)), np.uint8, order="F")
    for row in range(len(BOXES)):
        bitmaps[row, : row + 1, row] = 1
    one = with_proposals(96, 128, BOXES)
    one.set_metainfo(dict(proposal_masks=coco.encode(bitmaps)))
    model = small(test_cfg__rcnn__regress=False, test_cfg__rcnn__localisations=2)
    found = model.predict(picture(), [one])[0].pred_instances
    assert len(found) and torch.equal(found.bboxes, BOXES[found.masks.sum((1, 2)) - 1])


@pytest.mark.parametrize("name", [LITE, "multipath/multipath-lite-mask_coco"])
def test_no_proposals_give_no_detections_under_every_refinement(name):
    pyramid = dict(short_sides=(64, 96), max_long_side=200)
    settings = dict(flip=True, pyramid=pyramid, fractional_pooling=2, localisations=2)
    found = detect(small(name), [], box_voting=0.5, **settings)
    assert found.bboxes.shape == (0, 4) and ("masks" in found) == ("mask" in name)


def test_boxes_of_1000_pixels_stay_exact_in_bfloat16():
    model, box = small(test_dtype="bfloat16"), [[1001.3, 3.1, 1203.7, 60.2]]
    torch.nn.init.zeros_(model.roi_head.bbox_head.fc_reg.weight)
    torch.nn.init.zeros_(model.roi_head.bbox_head.fc_reg.bias)
    batch = dict(inputs=[255 * picture(64, 1280)[0]], data_samples=[with_proposals(64, 1280, box)])
    found = model.test_step(batch)[0].pred_instances.bboxes
    torch.testing.assert_close(found[:1], torch.tensor(box))


def test_raw_outputs_and_mistakes():
    model = small()
    ((logits, offsets),) = model(picture(), [with_proposals(96, 128, BOXES)], mode="tensor")
    wanted = model.roi_head._bbox_forward(model.extract_feat(picture()), bbox2roi([BOXES]))
    assert torch.equal(logits, wanted["cls_score"]) and offsets.shape == (60, 12)
    with pytest.raises(UserError, match="--proposals"):
        small(rpn_head=None).predict(picture(), [sample(96, 128)])
    with pytest.raises(UserError, match="'hflip' is unknown.*'flip'"):
        small(test_cfg__rcnn__hflip=True)
