import colorsys
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from mmengine.registry import init_default_scope

from mmunified.data.synthetic import write_shapes
from mmunified.data.transforms import GREY, RandomHSVGain, read_shrunk, resize_long_side
from mmunified.yolor import MosaicDataset
from mmunified.yolor.mosaic import LAYOUTS, Tile, compose, mix_up

SIDE = 160


def marked_tile(label, rng):
    """An image whose blue channel names its label, and whose red marks its one box."""
    width, height = rng.permutation([SIDE, rng.integers(60, SIDE + 1)])
    x, y = rng.integers(2, 25, 2)
    box = [x, y, rng.integers(x + 20, width - 1), rng.integers(y + 20, height - 1)]
    image = np.zeros((height, width, 3), np.uint8)
    image[..., 0] = 10 * label
    image[box[1] : box[3], box[0] : box[2], 2] = 255
    return Tile(image, np.array([box], float), np.array([label]))


@pytest.mark.parametrize("count", LAYOUTS)
def test_boxes_enclose_their_pixels(count):
    rng, errors = np.random.default_rng(0), []
    np.random.seed(0)
    for _ in range(60):
        image, boxes, labels = compose([marked_tile(n, rng) for n in range(count)], SIDE, 0.5, 0.5)
        for box, label in zip(boxes, labels, strict=True):
            mask = (image[..., 0] == 10 * label) & (image[..., 2] > 127)
            x, y, w, h = cv2.boundingRect(mask.astype(np.uint8))
            errors.append(box - [x, y, x + w, y + h])
    assert len(errors) > 30
    assert np.abs(errors).max() < 0.6  # rounding to whole pixels
    assert np.abs(np.mean(errors, axis=0)).max() < 0.1  # and no bias


@pytest.mark.parametrize("count", [4, 9])
def test_tiles_never_overlap(count):
    rng = np.random.default_rng(0)
    for _ in range(100):
        sizes = rng.integers(20, SIDE + 1, (count, 2))
        low = LAYOUTS[count](sizes, SIDE)
        shared = np.minimum(low[:, None] + sizes[:, None], low + sizes) - np.maximum(
            low[:, None], low
        )
        assert ((shared > 1e-6).all(-1) == np.eye(count)).all()


def test_slivers_and_mostly_hidden_boxes_are_dropped():
    boxes = [[10, 10, 50, 50], [10, 60, 12, 90], [10, 95, 130, 100], [-100, 0, 5, 40]]
    boxes += [[-60, 0, 10, 40]]
    tile = Tile(np.zeros((SIDE, SIDE, 3), np.uint8), np.array(boxes, float), np.arange(5))
    _, kept, labels = compose([tile], SIDE, scale=0, translate=0)
    assert labels.tolist() == [0, 4]
    assert kept.tolist() == [[10, 10, 50, 50], [0, 0, 10, 40]]


def test_one_tile_is_centred_on_grey():
    image = np.random.default_rng(0).integers(0, 255, (100, SIDE, 3), dtype=np.uint8)
    found = compose([Tile(image, np.zeros((0, 4)), np.zeros(0, int))], SIDE, 0, 0).image
    assert (found == np.pad(image, [(30, 30), (0, 0), (0, 0)], constant_values=GREY)).all()


def test_mix_up_blends_by_beta_8_8_and_keeps_all_boxes():
    tiles = [
        Tile(np.full((2, 2, 3), v, np.uint8), np.ones((1, 4)), np.array([v])) for v in (0, 200)
    ]
    np.random.seed(0)
    blends = [mix_up(*tiles) for _ in range(2000)]
    weights = [blend.image.mean() / 200 for blend in blends]
    assert np.mean(weights) == pytest.approx(0.5, abs=0.01)
    assert np.std(weights) == pytest.approx((1 / 68) ** 0.5, rel=0.05)
    assert blends[0].labels.tolist() == [0, 200]


def test_hsv_gains_multiply():
    np.random.seed(3)
    gains = 1 + np.random.uniform(-1, 1, 3) * [0.015, 0.7, 0.4]
    np.random.seed(3)
    found = RandomHSVGain()({"img": np.array([[[60, 150, 90]]], np.uint8)})["img"][0, 0]
    wanted = colorsys.hsv_to_rgb(*(colorsys.rgb_to_hsv(90, 150, 60) * gains))
    np.testing.assert_allclose(found[::-1], wanted, atol=3)


def test_shrinking_averages_areas():
    stripes = np.tile(np.array([255, 0, 0, 0], np.uint8)[None, :, None], (8, 4, 3))
    image, factors = resize_long_side(stripes, 4)
    assert (image == 64).all() and image.shape == (2, 4, 3) and factors == (0.25, 0.25)


def test_the_final_phase_reaches_live_loader_processes(tmp_path):
    init_default_scope("mmdet")
    write_shapes(tmp_path, {"train": 4, "val": 1}, size=64)
    dataset = MosaicDataset(
        dict(type="FolderDataset", source=str(tmp_path)),
        pipeline=[],
        size=64,
        tiles=9,
        mixup=1.0,
        final=dict(share=25 / 450, tiles=4, mixup=0.0),
    )
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    for epoch, images in ((424, 18), (425, 4), (449, 4), (0, 18)):
        dataset.set_epoch(epoch, 450)
        assert {len(item["mixed_paths"]) for item in loader} == {images}


def test_mixing_a_batch_decodes_each_of_its_images_once(tmp_path, monkeypatch):
    init_default_scope("mmdet")
    write_shapes(tmp_path, {"train": 24, "val": 1}, size=64)
    images, read = dict(type="FolderDataset", source=str(tmp_path)), Mock(wraps=read_shrunk)
    monkeypatch.setattr("mmunified.yolor.mosaic_dataset.read_shrunk", read)
    dataset = MosaicDataset(images, [], 64, mixup=0.5, cache_megabytes=0, mix_batches=True)
    np.random.seed(0)
    for batch in torch.utils.data.DataLoader(dataset, 8, collate_fn=list):
        own = [item["img_path"] for item in batch]
        assert [call.args[0] for call in read.call_args_list] == own
        assert {path for item in batch for path in item["mixed_paths"]} == set(own)
        assert all(len(set(item["mixed_paths"][:4])) == 4 for item in batch)
        read.reset_mock()
    few = dataset.__getitems__(range(4))
    assert len({path for item in few for path in item["mixed_paths"]}) > 4
