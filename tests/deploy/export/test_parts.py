"""The pieces of a graph, each against the code that a checkpoint runs."""

import io

import numpy as np
import pytest
import torch
from mmdet.registry import TRANSFORMS
from mmdet.structures import DetDataSample
from mmengine.model import ImgDataPreprocessor
from mmengine.structures import InstanceData

from mmunified.deploy.export import checking
from mmunified.deploy.export.formats import runtime
from mmunified.deploy.export.pixels import Pixels
from mmunified.deploy.export.suppression import survivors
from mmunified.ops.boxes import best_after_nms
from mmunified.ops.roi_pool import RoIMaxPool
from models import random_boxes

STEPS = [
    dict(type="ResizeLongSide", size=64),
    dict(type="UniTResize", scale=(48, 80)),
    dict(type="Resize", scale=(80, 48), keep_ratio=True),
    dict(type="Resize", scale=(64, 64), keep_ratio=True, interpolation="area"),
    dict(type="Resize", scale=(64, 40), keep_ratio=False, interpolation="area"),
]


@pytest.mark.parametrize("settings", STEPS, ids=str)
def test_resizing_is_the_pipelines_to_a_grey_level(settings):
    random, step = np.random.default_rng(0), TRANSFORMS.build(settings)
    pixels = Pixels([step], ImgDataPreprocessor())
    halves = [(85, 128), (87, 128), (128, 85)]
    for shape in [*random.integers(8, 300, (40, 2)).tolist(), *halves, (64, 64), (1, 1), (9, 700)]:
        image = random.integers(256, size=(*shape, 3), dtype=np.uint8)
        found = pixels.resized(torch.from_numpy(image)[None])[0].permute(1, 2, 0).numpy()
        np.testing.assert_allclose(found, step({"img": image})["img"], atol=1, err_msg=str(shape))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def in_onnx_runtime(function, *example):
    file, names = io.BytesIO(), [f"input{n}" for n in range(len(example))]
    axes = {name: [0] for name in names}
    settings = dict(input_names=names, dynamic_axes=axes, opset_version=17, dynamo=False)
    torch.onnx.export(Function(function), example, file, **settings)
    session = runtime("onnxruntime", "onnx").InferenceSession(file.getvalue())
    return lambda *xs: session.run(None, dict(zip(names, (x.numpy() for x in xs), strict=True)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("boxes_per_class", [(), (3,)])
def test_a_batchs_survivors_are_each_images_own(boxes_per_class):
    generator = torch.Generator().manual_seed(0)
    shape = (4, 60, *boxes_per_class)
    boxes = random_boxes(generator, int(np.prod(shape)), 50, 50).view(*shape, 4)
    scores = torch.rand(4, 60, 3, generator=generator) * torch.tensor([1, 0.51, 0, 1]).view(4, 1, 1)
    example = boxes[:1], scores[:1], torch.zeros(1)
    run = in_onnx_runtime(lambda *inputs: survivors(*inputs, 0.3, 25), *example)
    for threshold in (0.0, 0.5, 1.0):
        found = run(boxes, scores, torch.tensor([threshold]))
        for own, own_scores, *results in zip(boxes, scores, *found, strict=True):
            rows, labels, kept = best_after_nms(
                own, own_scores, threshold, dict(iou_threshold=0.3), 25
            )
            wanted = own[rows, labels] if boxes_per_class else own[rows], kept, labels, rows
            for result, values in zip(results, wanted, strict=True):
                np.testing.assert_array_equal(result[: len(rows)], values)
            assert not results[1][len(rows) :].any()


@pytest.mark.filterwarnings("ignore")
def test_onnx_runtime_rounds_regions_as_fast_rcnn_does():
    generator, layer = torch.Generator().manual_seed(0), RoIMaxPool(7, 0.25)
    maps = torch.randn(2, 3, 60, 80, generator=generator)
    corners = random_boxes(generator, 600, 400, 400) - 50
    corners[:300] = corners[:300].round()  # A quarter of these are half way between two cells.
    rois = torch.cat([torch.arange(600)[:, None] % 2, corners], dim=1)
    (found,) = in_onnx_runtime(lambda x, r: layer(x, r), maps, rois[:2])(maps, rois)
    np.testing.assert_array_equal(found, layer(maps, rois))


def changed(found, **fields):
    return InstanceData(**{**dict(found.items()), **fields})


def detections(change=lambda found: found):
    boxes = random_boxes(torch.Generator().manual_seed(0), 30, 200, 200)
    found = InstanceData(bboxes=boxes, scores=torch.linspace(0.9, 0.1, 30), labels=torch.arange(30))
    return [DetDataSample(pred_instances=change(found))]


@pytest.mark.parametrize(
    "change",
    [
        lambda found: changed(found, bboxes=found.bboxes + 3),
        lambda found: changed(found, bboxes=found.bboxes * torch.nan),
        lambda found: changed(found, scores=found.scores * 0.95),
        lambda found: changed(found, labels=found.labels + 1),
        lambda found: found[:15],
        lambda found: found[:0],
    ],
    ids=["moved", "nan", "scores", "labels", "fewer", "none"],
)
def test_the_check_sees_a_difference_either_way(change):
    for pair in ((detections(), detections(change)), (detections(change), detections())):
        with pytest.raises(checking.Mismatch):
            checking.compare(*pair, checking.FLOAT32, "here", 0)


def test_the_check_allows_rounding_and_one_tipped_detection():
    rounded = detections(
        lambda found: changed(found, bboxes=found.bboxes + 1e-3)[found.labels != 9]
    )
    counts = checking.compare(detections(), rounded, checking.FLOAT32, "here", 0)
    assert counts == {"detections": 30, "matched": 29}


@pytest.mark.parametrize("name", ["pred_embedding", "pred_scores", "pred_label_scores"])
def test_the_check_sees_other_vectors(name):
    wanted, found = (DetDataSample(**{name: torch.tensor([0.5, x])}) for x in (0.5, 0.45))
    with pytest.raises(checking.Mismatch, match="off by 0.05"):
        checking.compare([wanted], [found], checking.FLOAT32, "here", 0)
