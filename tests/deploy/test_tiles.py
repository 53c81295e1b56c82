import cv2
import numpy as np
import pytest
from pycocotools import mask as coco

from mmunified.deploy.tiles import plan_windows, predict_tiled
from mmunified.errors import UserError
from mmunified.ops import masks

TILE = 100


def blobs(image):
    """A perfect detector: each patch of one colour channel is an object of that class."""
    detections = []
    for channel, label in enumerate("bgr"):
        count, owners, stats, _ = cv2.connectedComponentsWithStats(
            (image[..., channel] > 127).view(np.uint8)
        )
        for index in range(1, count):
            x, y, w, h, area = stats[index].tolist()
            detections.append(
                {
                    "label": label,
                    "score": 0.6 + 0.3 / area,  # so a piece outranks its whole object
                    "box": [x, y, x + w, y + h],
                    "mask": masks.encode(owners == index),
                }
            )
    return {"detections": detections, "answer": image.shape[:2]}


def tiled(image, detector=blobs, input_side=10_000):
    return predict_tiled(image, TILE, input_side, lambda crops: map(detector, crops))


def objects(result):
    return sorted((d["label"], d["box"], d["mask"]["counts"]) for d in result["detections"])


def scene(*rectangles, height=250, width=400):
    image = np.zeros((height, width, 3), np.uint8)
    for x1, y1, x2, y2, channel in rectangles:
        image[y1:y2, x1:x2, channel] = 255
    return image


# Tiles start at 0, 75, 150, ... so their seams lie at 75, 100, 150, 175, ...
@pytest.mark.parametrize(
    "rectangles",
    [
        [],
        [(92, 10, 108, 30, 0)],  # on a seam
        [(90, 90, 110, 110, 0)],  # where four tiles meet
        [(80, 80, 95, 95, 0)],  # whole in four tiles
        [(60, 60, 120, 120, 0)],  # wider than the overlap
        [(20, 30, 330, 220, 0)],  # larger than a tile
        [(5, 90, 395, 110, 0)],  # long and thin, along a seam
        [(0, 0, 400, 250, 0)],
        [(0, 0, 10, 10, 0), (390, 240, 400, 250, 0)],  # The image's edge is no seam.
        [(70, 10, 99, 40, 0), (101, 10, 130, 40, 0)],  # neighbours on either side of a seam
        [(60, 60, 120, 120, 0), (60, 60, 120, 120, 1), (90, 90, 110, 110, 2)],
    ],
)
def test_each_object_is_found_once_and_whole(rectangles):
    image = scene(*rectangles)
    assert len(blobs(image)["detections"]) == len(rectangles)
    assert objects(tiled(image)) == objects(blobs(image))


@pytest.mark.parametrize("seed", range(25))
def test_random_scenes_give_the_boxes_and_masks_of_one_pass(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(60, 520, 2).tolist()
    image, free = np.zeros((height, width, 3), np.uint8), np.ones((height, width), bool)
    for _ in range(60):
        (x, y), (w, h) = rng.integers([width, height]), (3 + 300 * rng.random(2) ** 4).astype(int)
        if free[max(0, y - 1) : y + h + 1, max(0, x - 1) : x + w + 1].all():
            image[y : y + h, x : x + w, rng.integers(3)], free[y : y + h, x : x + w] = 255, False
    assert objects(tiled(image)) == objects(blobs(image))


@pytest.mark.parametrize("faint", [False, True])
def test_pieces_are_joined_if_no_larger_window_finds_the_object(faint):
    def near_sighted(image):
        if max(image.shape[:2]) <= TILE:
            return blobs(image)
        found = blobs(image)["detections"] if faint else []
        return {
            "detections": [d | {"score": 0.01, "box": np.add(d["box"], 2).tolist()} for d in found]
        }

    image = scene((20, 30, 330, 130, 0), (40, 140, 360, 160, 0))
    confident = [d for d in tiled(image, near_sighted)["detections"] if d["score"] > 0.5]
    assert objects({"detections": confident}) == objects(blobs(image))


def test_shrunk_windows_map_back_and_the_whole_image_gives_the_rest():
    image = scene((20, 32, 332, 220, 0))
    result = tiled(image, input_side=TILE)
    (found,), (wanted,) = result["detections"], blobs(image)["detections"]
    np.testing.assert_allclose(found["box"], wanted["box"], atol=2)
    assert coco.iou([found["mask"]], [wanted["mask"]], [0])[0, 0] > 0.97
    assert result["answer"] == (62, 100) and result["tile"] == TILE


@pytest.mark.legacy
@pytest.mark.parametrize("window", [(3, 2, 10, 7), (0, 0, 12, 9), (5, 0, 12, 9), (5, 4, 12, 9)])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_pasted_mask_is_the_encoding_of_the_pasted_pixels(window, share):
    x1, y1, x2, y2 = window
    whole = np.zeros((9, 12), bool)
    whole[y1:y2, x1:x2] = np.random.default_rng(0).random((y2 - y1, x2 - x1)) < share
    assert masks.paste(masks.encode(whole[y1:y2, x1:x2]), window, 9, 12) == masks.encode(whole)


def test_senseless_tiles_are_refused():
    with pytest.raises(UserError, match="at least 32"):
        plan_windows(500, 500, 2)
    with pytest.raises(UserError, match="larger tiles"):
        plan_windows(12_000, 12_000, 32)
