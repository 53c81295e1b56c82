import json

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmunified.data import FolderDataset
from mmunified.engine import FastCocoMetric
from models import random_boxes

KEYS = ["mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l"]


def with_detections(info, generator, num_classes, noise=30):
    """Jittered copies of the true boxes, and false ones, with tied scores among them."""
    boxes = torch.tensor([one["bbox"] for one in info["instances"]]).view(-1, 4).repeat(2, 1)
    labels = torch.tensor([one["bbox_label"] for one in info["instances"]] * 2, dtype=torch.long)
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    boxes = boxes + 0.08 * sides * torch.randn(boxes.shape, generator=generator)
    found = dict(
        bboxes=torch.cat([boxes, random_boxes(generator, noise, 400, 400)]),
        labels=torch.cat([labels, torch.randint(num_classes, (noise,), generator=generator)]),
        scores=torch.rand(len(boxes) + noise, generator=generator).round(decimals=2),
    )
    return {**info, "pred_instances": found}


def evaluate(samples, meta, **settings):
    metric = FastCocoMetric(**settings)
    metric.dataset_meta = meta
    metric.process(None, samples)
    return metric.evaluate(len(samples)), metric.per_class


def assert_equals_pycocotools(samples, meta, annotations, folder):
    metrics, per_class = evaluate(samples, meta, outfile_prefix=folder / "found")
    truth = COCO(annotations)
    reference = COCOeval(truth, truth.loadRes(str(folder / "found.bbox.json")), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert reference.stats[0] > 0.1
    np.testing.assert_allclose([metrics[f"coco/bbox_{k}"] for k in KEYS], reference.stats[:6], 1e-9)
    wanted = reference.eval["precision"][..., 0, 2].mean((0, 1))
    np.testing.assert_allclose([row["mAP"] for row in per_class.values()], wanted, 1e-9)


@pytest.mark.legacy
@pytest.mark.parametrize("seed", range(3))
def test_equals_pycocotools(seed, tmp_path):
    generator, rng = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
    samples, annotations = [], []
    for image in rng.permutation(12).tolist():
        instances = []
        for x1, y1, x2, y2 in random_boxes(generator, rng.choice([0, 5, 90]), 400, 400).tolist():
            label, crowd = int(rng.integers(2)), int(rng.random() < 0.1)
            area = rng.uniform(0.5, 1) * (x2 - x1) * (y2 - y1)
            instances.append(
                dict(bbox=[x1, y1, x2, y2], bbox_label=label, ignore_flag=crowd, area=area)
            )
            record = dict(bbox=[x1, y1, x2 - x1, y2 - y1], category_id=[3, 7][label], iscrowd=crowd)
            annotations.append(dict(record, id=len(annotations) + 1, image_id=image, area=area))
        samples.append(with_detections(dict(img_id=image, instances=instances), generator, 3))
    path = tmp_path / "truth.json"
    images, categories = ([{"id": n} for n in ids] for ids in (range(12), (3, 7, 9)))
    path.write_text(
        json.dumps(dict(info={}, images=images, annotations=annotations, categories=categories))
    )
    meta = dict(classes=("a", "b", "absent"), category_ids=[3, 7, 9])
    assert_equals_pycocotools(samples, meta, path, tmp_path)


def test_equals_pycocotools_on_coco(shared, tmp_path):
    dataset = FolderDataset(str(shared / "data/coco-mini"), "val", test_mode=True)
    generator = torch.Generator().manual_seed(0)
    samples = [
        with_detections(dataset.get_data_info(i), generator, 80) for i in range(len(dataset))
    ]
    annotations = shared / "data/coco-mini/annotations/instances_val2017.json"
    assert_equals_pycocotools(samples, dataset.metainfo, annotations, tmp_path)


def perfect(count, found):
    boxes = torch.tensor([[10.0 * n, 0, 10 * n + 8, 8] for n in range(count)]).view(-1, 4)
    detections = dict(
        bboxes=boxes[:found], scores=torch.ones(found), labels=torch.zeros(found).long()
    )
    instances = [dict(bbox=box, bbox_label=0) for box in boxes.tolist()]
    return [dict(img_id=0, instances=instances, pred_instances=detections)]


@pytest.mark.parametrize(
    "count, found, limit, wanted",
    [
        (3, 3, 100, 1),
        (3, 0, 100, 0),
        (0, 0, 100, -1),
        (200, 200, 100, 51 / 101),
        (200, 200, 300, 1),
        (200, 200, None, 1),
    ],
)
def test_extremes(count, found, limit, wanted):
    metrics, _ = evaluate(perfect(count, found), dict(classes=("a",)), max_detections=limit)
    assert metrics["coco/bbox_mAP"] == pytest.approx(wanted)
