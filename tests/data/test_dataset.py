import json

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric
from mmdet.registry import DATASETS
from mmengine.registry import DefaultScope
from pycocotools.coco import COCO

from data.layouts import (
    HEIGHT,
    TRAIN,
    VAL,
    WIDTH,
    coco_folder,
)
from mmunified.data import FolderDataset
from mmunified.errors import UserError

LOAD = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]


@pytest.fixture(autouse=True)
def mmdet_scope():
    with DefaultScope.overwrite_default_scope("mmdet"):
        yield


@pytest.fixture
def source(tmp_path):
    coco_folder(tmp_path / "train", TRAIN, ids={"dog": 4, "cat": 9})
    coco_folder(tmp_path / "val", VAL, ids={"cat": 0, "dog": 1})
    return str(tmp_path)


def test_data_info_and_metainfo(source):
    dataset = FolderDataset(source, "val")
    assert dataset.get_data_info(0) == dict(
        img_path=f"{source}/val/d.jpg",
        img_id=0,
        height=HEIGHT,
        width=WIDTH,
        instances=[dict(bbox=[20, 10, 60, 30], bbox_label=1, ignore_flag=0, area=800)],
        sample_idx=0,
    )
    metainfo = json.loads(json.dumps(dataset.metainfo))
    assert (metainfo["classes"], metainfo["category_ids"]) == (["dog", "cat"], [1, 0])
    assert FolderDataset(source, lazy_init=True).metainfo["category_ids"] == [4, 9]
    everything = FolderDataset(source, "all")
    assert [everything.get_data_info(n)["img_id"] for n in range(len(everything))] == [1, 2, 3, 4]


def test_training_split_reports(source, monkeypatch):
    logged = []
    monkeypatch.setattr("mmunified.data.dataset.print_log", lambda text, **_: logged.append(text))
    FolderDataset(source)
    FolderDataset(source, "val", test_mode=True)
    assert len(logged) == 1 and "dog 2, cat 1" in logged[0]


def test_refusals(source):
    with pytest.raises(UserError, match="no 'test' split, only train, val"):
        FolderDataset(source, "test")
    with pytest.raises(UserError, match="no class dgo, but has dog"):
        FolderDataset(source, metainfo=dict(classes=("cat", "dgo")))
    with pytest.raises(UserError, match="no 'train' split, only val"):
        FolderDataset(f"{source}/val")


def test_background_is_kept_unless_filtered(source):
    assert len(FolderDataset(source)) == 3
    assert len(FolderDataset(source, filter_cfg=dict(filter_empty_gt=True, min_size=32))) == 2


def test_stock_wrappers(source):
    inner = dict(type="FolderDataset", source=source, pipeline=LOAD)
    balanced = dict(type="ClassBalancedDataset", dataset=inner, oversample_thr=1.0)
    assert len(DATASETS.build(balanced)) > 3
    mosaic = [dict(type="Mosaic", img_scale=(64, 64)), dict(type="PackDetInputs")]
    mixed = DATASETS.build(dict(type="MultiImageMixDataset", dataset=inner, pipeline=mosaic))
    assert mixed[0]["inputs"].shape == (3, 128, 128)


def test_stock_metric_scores_the_labels_as_perfect(source):
    dataset = FolderDataset(source, "all", test_mode=True)
    metric = CocoMetric()
    metric.dataset_meta = dataset.metainfo
    for info in dataset:
        boxes = torch.tensor([item["bbox"] for item in info["instances"]]).reshape(-1, 4)
        labels = torch.tensor([item["bbox_label"] for item in info["instances"]]).long()
        predicted = dict(bboxes=boxes, labels=labels, scores=torch.ones(len(boxes)))
        metric.process({}, [info | dict(ori_shape=(HEIGHT, WIDTH), pred_instances=predicted)])
    assert metric.evaluate(len(dataset))["coco/bbox_mAP"] == 1


@pytest.mark.parametrize("split", ["train", "val"])
def test_coco_mini_equals_pycocotools(shared, split):
    reference = COCO(shared / f"data/coco-mini/annotations/instances_{split}2017.json")
    dataset = FolderDataset(str(shared / "data/coco-mini"), split)
    ids = dataset.metainfo["category_ids"]
    assert ids == sorted(reference.cats) and len(dataset) == len(reference.imgs)
    assert list(dataset.metainfo["classes"]) == [reference.cats[n]["name"] for n in ids]
    for info in dataset:
        for ours, theirs in zip(
            info["instances"], reference.imgToAnns[info["img_id"]], strict=True
        ):
            x, y, width, height = theirs["bbox"]
            np.testing.assert_allclose(ours["bbox"], [x, y, x + width, y + height], atol=0.02)
            assert ids[ours["bbox_label"]] == theirs["category_id"]
            assert (ours["ignore_flag"], ours["area"]) == (theirs["iscrowd"], theirs["area"])
            assert ours["mask"] == theirs["segmentation"]


@pytest.mark.parametrize(("folder", "cause"), [("gone", "does not exist"), ("", "no labels")])
def test_a_lazy_set_needs_its_data_only_when_it_is_loaded(tmp_path, folder, cause):
    dataset = FolderDataset(str(tmp_path / folder), lazy_init=True)
    assert dataset.metainfo == {}
    with pytest.raises(UserError, match=cause):
        len(dataset)
