import copy

import numpy as np
import pytest
import torch
from mmdet.datasets.transforms import Resize
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from mmengine.dataset import Compose
from mmengine.registry import init_default_scope

from mmunified.data.transforms import ResizeWithin
from mmunified.rcnn import WithProposals
from models import random_boxes

STEPS = {
    "flip and resize": [
        dict(type="RandomResize", scale=(200, 100), ratio_range=(0.5, 2), keep_ratio=True),
        dict(type="RandomFlip", prob=0.9, direction=["horizontal", "vertical"]),
    ],
    "crop": [dict(type="RandomCrop", crop_size=(50, 40), allow_negative_crop=True)],
    "rotate": [dict(type="Rotate", min_mag=20.0, max_mag=30.0)],
    "expand": [dict(type="Expand", prob=1)],
}


def labelled(boxes):
    bitmaps = np.zeros((len(boxes), 80, 100), np.uint8)
    for bitmap, (x1, y1, x2, y2) in zip(bitmaps, boxes.int(), strict=True):
        bitmap[y1:y2, x1:x2] = 1
    return dict(
        img=np.zeros((80, 100, 3), np.uint8),
        img_shape=(80, 100),
        gt_bboxes=HorizontalBoxes(boxes),
        gt_bboxes_labels=np.arange(len(boxes)),
        gt_ignore_flags=np.zeros(len(boxes), bool),
        gt_masks=BitmapMasks(bitmaps, 80, 100),
    )


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("seed", range(5))
def test_proposals_move_as_labels_do_and_leave_the_labels_alone(name, seed):
    init_default_scope("mmdet")
    boxes = random_boxes(torch.Generator().manual_seed(seed), 30, 80, 100)
    truth, given = boxes[: seed % 4 * 2], boxes[10:]

    def moved(transform, results):
        np.random.seed(seed)
        return transform(copy.deepcopy(results))

    proposals = dict(bboxes=given.numpy(), scores=np.arange(20), masks=list(range(20)))
    found = moved(WithProposals(STEPS[name], 15), {**labelled(truth), "proposals": proposals})
    wanted, as_labels = (moved(Compose(STEPS[name]), labelled(x)) for x in (truth, given[:15]))
    assert torch.equal(found["gt_bboxes"].tensor, wanted["gt_bboxes"].tensor)
    np.testing.assert_array_equal(found["gt_bboxes_labels"], wanted["gt_bboxes_labels"])
    np.testing.assert_array_equal(found["gt_masks"].masks, wanted["gt_masks"].masks)
    kept = (as_labels["gt_bboxes"].areas > 0).numpy()
    np.testing.assert_array_equal(found["proposals"], as_labels["gt_bboxes"].numpy()[kept])
    rows = as_labels["gt_bboxes_labels"][kept].tolist()
    assert found["proposals_scores"].tolist() == found["proposal_masks"] == rows


@pytest.mark.parametrize("count", [0, 1])
def test_before_labels_are_loaded(count):
    init_default_scope("mmdet")
    boxes = np.array([[1, 2, 30, 40]] * count)
    step = WithProposals([dict(type="Resize", scale=(200, 160))])
    found = step(dict(img=np.zeros((80, 100, 3), np.uint8), proposals=dict(bboxes=boxes)))
    assert found["proposals"].tolist() == (2 * boxes).tolist() and "gt_bboxes" not in found


def test_resizing_is_mmdets_and_keeps_a_sliver():
    image = np.random.default_rng(0).integers(256, size=(75, 2000, 3), dtype=np.uint8)
    wanted = Resize(scale=(320, 200), keep_ratio=True)(dict(img=image))
    np.testing.assert_equal(ResizeWithin((320, 200))(dict(img=image)), wanted)
    assert ResizeWithin((320, 200))(dict(img=image[:3]))["img"].shape == (1, 320, 3)
