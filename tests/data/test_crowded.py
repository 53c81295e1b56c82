"""Images with more objects than COCO's 100."""

import logging
from pathlib import Path

import mmdet
import pytest
import torch
from mmdet.registry import DATASETS, METRICS, MODELS
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.registry import init_default_scope

from data.layouts import VAL, coco_folder
from mmunified.unit import detection_task
from mmunified.workflows.own_data import use_data
from mmunified.workflows.settings import components, drop_pretrained
from models import config


def crowd(folder, count):
    boxes = [("cat", n % 40 * 2, n // 40, n % 40 * 2 + 2, n // 40 + 1) for n in range(count)]
    coco_folder(folder / "train", VAL)
    coco_folder(folder / "val", {"a": boxes})
    return folder


def prepared(name, folder):
    init_default_scope("mmdet")
    cfg = config(f"{name}_coco")
    use_data(cfg, folder)
    return cfg


def score(cfg, most=None):
    """Of the true boxes, or the first of them."""
    dataset, metric = DATASETS.build(cfg.val_dataloader.dataset), METRICS.build(cfg.val_evaluator)
    info, metric.dataset_meta = dataset.get_data_info(0), dataset.metainfo
    boxes = torch.tensor([one["bbox"] for one in info["instances"]])[:most]
    found = dict(bboxes=boxes, labels=torch.ones(len(boxes)).long(), scores=torch.ones(len(boxes)))
    metric.process(None, [info | dict(pred_instances=found)])
    return metric.evaluate(1)["coco/bbox_mAP"]


@pytest.mark.parametrize(
    "name, count",
    [
        ("yolor/yolor-tiny", 301),
        ("yolor/yolor-tiny", 1000),
        ("multipath/multipath-lite", 101),
        ("multipath/multipath-lite", 1000),
        ("unified/yolor-multipath-tiny", 1000),
        ("unit/unit-lite", 120),
    ],
)
def test_a_model_can_return_every_object_and_would_then_score_one(name, count, tmp_path):
    cfg = prepared(name, crowd(tmp_path, count))
    assert score(cfg) == 1
    drop_pretrained(cfg)
    for part in components(cfg.model):
        part.update({"score_thr": 0} if "score_thr" in part else {})
    torch.manual_seed(0)
    batch = pseudo_collate([DATASETS.build(cfg.val_dataloader.dataset)[0]])
    with torch.no_grad():
        assert len(MODELS.build(cfg.model).eval().test_step(batch)[0].pred_instances) >= count


def test_limits_follow_only_crowded_data(tmp_path):
    usual, crowded = crowd(tmp_path / "a", 100), crowd(tmp_path / "b", 1000)
    name = "fast_rcnn/fast-rcnn-vgg16"
    assert prepared(name, usual).model.test_cfg == config(f"{name}_coco").model.test_cfg
    limits = prepared(name, crowded).model.test_cfg
    assert (limits.rpn.nms_pre, limits.rpn.max_per_img, limits.rcnn.max_per_img) == (
        6000,
        3000,
        1500,
    )
    assert prepared("implicit/rtmdet-tiny-implicit", crowded).model.test_cfg.max_per_img == 1500
    assert detection_task(crowded).settings["head"]["test_cfg"] == {"max_per_img": 1500}


@pytest.mark.parametrize(
    "name, key, limit",
    [
        ("sparse_rcnn/sparse-rcnn_r50_fpn_1x", "max_per_img", 100),  # It has 100 proposals.
        ("centernet/centernet_r18_8xb16-crop512-140e", "topk", 500),
    ],
)
def test_a_stock_model_is_asked_for_as_many_boxes_as_it_can_give(name, key, limit, tmp_path):
    cfg = Config.fromfile(Path(mmdet.__file__).parent / f".mim/configs/{name}_coco.py")
    use_data(cfg, crowd(tmp_path, 301))
    assert [part[key] for part in components(cfg.model.test_cfg) if key in part] == [limit]


def test_a_units_higher_limit_stays(tmp_path):
    cfg = config("unit/unit-lite_coco")
    (task,) = cfg.model.tasks.values()
    task.head.test_cfg = {"max_per_img": 900}
    use_data(cfg, crowd(tmp_path, 120))
    assert task.head.test_cfg == {"max_per_img": 900}


def test_too_few_queries_are_named(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr("mmunified.engine.coco_metric.print_log", lambda *said: logged.append(said))
    assert score(prepared("unit/unit", crowd(tmp_path, 200)), most=100) == pytest.approx(51 / 101)
    (warning,) = (said[0] for said in logged if logging.WARNING in said)
    assert "200 objects" in warning and "more than 100 boxes" in warning and "queries" in warning
