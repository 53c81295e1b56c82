import cv2
import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import InstanceData
from PIL import Image
from pycocotools import mask as coco

import mmunified
from mmunified.deploy import inputs
from mmunified.deploy.predictor import run
from mmunified.deploy.results import describe
from mmunified.deploy.tasks import Task
from mmunified.host.safe_config import config_text
from mmunified.workflows.drawing import draw_result
from mmunified.workflows.settings import components, set_size


@pytest.fixture(scope="module")
def mask_rcnn(tmp_path_factory):
    """A small stock Mask R-CNN with random weights. What lies in its padding changes its boxes."""
    folder = tmp_path_factory.mktemp("mask")
    (folder / "c.py").write_text("_base_ = 'mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'")
    cfg = Config.fromfile(folder / "c.py", format_python_code=False)
    set_size(cfg, 160)
    small = dict(in_channels=8, out_channels=8, feat_channels=8, conv_out_channels=8)
    for part in components(cfg.model):
        part.update({k: v for k, v in dict(small, num_classes=2).items() if k in part})
    cfg.model.backbone.update(depth=18, base_channels=8, stem_channels=8, init_cfg=None)
    cfg.model.neck.in_channels = [8, 16, 32, 64]
    cfg.model.test_cfg.rpn.max_per_img, cfg.model.test_cfg.rcnn.max_per_img = 30, 4
    init_default_scope("mmdet")
    torch.manual_seed(0)
    meta = {"cfg": config_text(cfg), "dataset_meta": {"classes": ("a", "b")}}
    torch.save({"meta": meta, "state_dict": MODELS.build(cfg.model).state_dict()}, folder / "m.pth")
    return mmunified.load(folder / "m.pth", "cpu")


def noise(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


def boxes(result):
    return np.array([one["box"] for one in result["detections"]])


@pytest.mark.legacy
def test_a_mixed_batch_gives_each_image_its_own_boxes(mask_rcnn):
    images = [noise(30, 90), noise(90, 40), noise(60, 180), noise(64, 64)]
    for image, result in zip(images, mask_rcnn(images, 0), strict=True):
        np.testing.assert_allclose(boxes(result), boxes(mask_rcnn(image, 0)), atol=0.01)
        assert len(boxes(result)) == 4
    padded = run(mask_rcnn.model, map(mask_rcnn.pipeline, images))[0]
    assert not np.allclose(padded.pred_instances.bboxes, boxes(mask_rcnn(images[0], 0)), atol=0.01)


@pytest.mark.parametrize("tile", [0, 64])
def test_masks_are_in_the_original_pixels(mask_rcnn, tile):
    found = mask_rcnn(noise(100, 150), 0, tile=tile)["detections"]
    assert all(one["mask"]["size"] == [100, 150] for one in found)
    drawn = [one for one in found if coco.area(one["mask"])]
    assert drawn
    for one in drawn:
        x, y, w, h = coco.toBbox(one["mask"])
        assert (
            np.subtract([x, y, -x - w, -y - h], np.multiply(one["box"], [1, 1, -1, -1])) > -3
        ).all()


def test_only_an_image_beyond_any_photograph_is_tiled_unasked(trained, shapes):
    predictor = mmunified.load(trained["checkpoint"])
    image = cv2.imread(str(shapes / "test" / "0001.jpg"))
    strip = np.full((96, 8200, 3), 50, np.uint8)
    strip[:, 5000:5096] = image
    best = predictor(image, 0.1)["detections"][0]["score"]  # which differs from machine to machine
    result, wanted = predictor(strip, 0.7 * best), boxes(predictor(image, 0.9 * best))
    assert result["tile"] == 96 and len(wanted)
    for box in wanted + [5000, 0, 5000, 0]:
        assert np.abs(boxes(result) - box).max(1).min() < 8
    assert "tile" not in predictor(strip[:, :8000]) | predictor(strip, tile=0)
    assert [one.get("tile") for one in predictor([image, strip[:, :300], image], tile=96)] == [
        *(None, 96, None)
    ]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_a_path_and_its_pil_image_are_turned_alike(suffix, orientation, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"a{suffix}"
    exif[274] = orientation
    Image.fromarray(noise(20, 30)).save(path, exif=exif)
    assert inputs.as_bgr(path).shape == ((30, 20, 3) if orientation > 4 else (20, 30, 3))
    np.testing.assert_allclose(inputs.as_bgr(Image.open(path)), inputs.as_bgr(path) * 1.0, atol=2)


def test_xmp_turns_neither(tmp_path):
    Image.fromarray(noise(20, 30)).save(tmp_path / "a.jpg", xmp=b'<a tiff:Orientation="6"/>')
    for image in (tmp_path / "a.jpg", Image.open(tmp_path / "a.jpg")):
        assert inputs.as_bgr(image).shape == (20, 30, 3)


def test_large_images_make_smaller_batches():
    images = [np.broadcast_to(np.uint8(0), (side, side, 3)) for side in (9, 9, 9, 8000, 8000, 9)]
    assert [len(batch) for batch in inputs.in_batches(images, 3)] == [3, 2, 1]


def test_every_kind_of_result_is_described_and_drawn():
    pixels = torch.zeros(2, 120, 160, dtype=torch.bool)
    pixels[1, 30:40, 30:50] = True
    sample = DetDataSample(
        pred_label=1,
        pred_embedding=torch.tensor([0.0, 1.0]),
        pred_label_scores=torch.tensor([0.5, 0.75]),
        pred_instances=InstanceData(
            bboxes=torch.tensor([[0.0, 0, 9, 9], [20, 20, 60, 50]]),
            scores=torch.tensor([0.125, 0.5]),
            labels=torch.tensor([0, 1]),
            masks=pixels,
            attribute_scores=torch.tensor([[1, 0], [0.25, 0.75]]),
        ),
    )
    result = describe(sample, Task("", ("a", "b"), ("big", "red")), 0.25)
    (found,) = result["detections"]
    assert (coco.decode(found["mask"]) == pixels[1].numpy()).all()
    assert (found["label"], found["attributes"][0]) == ("b", {"label": "red", "score": 0.75})
    assert (result["answer"], result["embedding"]) == ("b", [0, 1])
    assert [one["label"] for one in result["labels"]] == ["b", "a"]

    def drawn(without=None):
        fewer = {key: value for key, value in result.items() if key != without}
        fewer["detections"] = [{key: value for key, value in found.items() if key != without}]
        return draw_result(np.zeros((120, 160, 3), np.uint8), fewer, ("a", "b"))

    assert ((drawn() != drawn("mask")).any(2) == pixels[1].numpy()).all()
    for key in ("attributes", "answer", "labels", "embedding"):
        assert (drawn() != drawn(key)).any(), key
    answer = describe(DetDataSample(pred_label=0), Task("", ("no",)), 0)
    assert answer == {"detections": [], "answer": "no"}


def test_masks_made_in_turn_are_those_that_mmdet_makes_at_once(mask_rcnn, monkeypatch):
    image = noise(90, 150)
    (sample,) = run(mask_rcnn.model, [mask_rcnn.pipeline(image)])
    assert isinstance(sample.pred_instances.masks[0], dict)
    found = mask_rcnn(image, score=0)["detections"]
    monkeypatch.delattr(mask_rcnn.model.roi_head.mask_head, "_predict_by_feat_single")
    assert len(found) > 1 and found == mask_rcnn(image, score=0)["detections"]
