import shutil
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.runner import Runner
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from commands import refusal, result
from mmunified.engine.curves import Curves, CurvesHook
from mmunified.host.checkpoints import read_checkpoint
from mmunified.workflows.report import pictures
from mmunified.workflows.report.analysis import THRESHOLDS, Analysis
from mmunified.workflows.report.matching import NOTHING, MatchedImage
from mmunified.workflows.report.page import write_report
from models import random_boxes


class Page(HTMLParser):
    """The tags, their addresses and the text, as a browser would part them."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = Counter(), [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.addresses += [v for k, v in attributes if k in ("src", "href") or k.startswith("on")]

    def handle_data(self, data):
        self.text.append(data.strip())


def matched(truth, detections, path="a.jpg"):
    """From rows of (box, label, crowd) and of (box, label, score)."""
    boxes, labels, scores = zip(*detections, strict=True) if detections else ([], [], [])
    found = {
        "bboxes": torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4),
        "labels": torch.tensor(labels, dtype=torch.long),
        "scores": torch.tensor(scores),
    }
    instances = [dict(bbox=b, bbox_label=k, ignore_flag=crowd) for b, k, crowd in truth]
    return MatchedImage.of({"img_path": str(path), "instances": instances, "pred_instances": found})


def random_image(generator, classes, objects=8, copies=3):
    """Detections are moved copies of the objects, a quarter of them with any class."""
    boxes = random_boxes(generator, objects, 200, 200)
    labels = torch.randint(classes, (objects,), generator=generator)
    crowd = torch.rand(objects, generator=generator) < 0.15
    moved = boxes.repeat(copies, 1)
    moved += torch.randn(len(moved), 2, generator=generator).repeat(1, 2) * 3
    scores, dice = torch.rand(2, len(moved), generator=generator)
    guesses = torch.randint(classes, (len(moved),), generator=generator)
    columns = (
        (boxes, labels, crowd),
        (moved, guesses.where(dice < 0.25, labels.repeat(copies)), scores),
    )
    return [list(zip(*(column.tolist() for column in side), strict=True)) for side in columns]


def pycocotools_counts(images, classes, threshold):
    """(correct, false, missed) for each class."""

    def records(side, key):
        return [
            dict(image_id=i, category_id=k, bbox=[x, y, u - x, v - y], area=1, **{key: last})
            for i, image in enumerate(images)
            for (x, y, u, v), k, last in image[side]
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(len(images))],
        "categories": [{"id": k} for k in range(classes)],
        "annotations": [one | {"id": n} for n, one in enumerate(records(0, "iscrowd"), 1)],
    }
    truth.createIndex()
    found = truth.loadRes([one for one in records(1, "score") if one["score"] >= threshold])
    evaluation = COCOeval(truth, found, "bbox")
    evaluation.params.iouThrs, evaluation.params.areaRng = np.array([0.5]), [[0, 1e10]]
    evaluation.evaluate()
    counts = np.zeros((classes, 3), int)
    for one in filter(None, evaluation.evalImgs):
        hits = one["dtMatches"][0][~one["dtIgnore"][0].astype(bool)] > 0
        objects = (one["gtIgnore"] == 0).sum()
        counts[one["category_id"]] += hits.sum(), (~hits).sum(), objects - hits.sum()
    return counts


@pytest.mark.legacy
@pytest.mark.parametrize("seed", range(4))
def test_counts_are_those_of_pycocotools(seed):
    generator = torch.Generator().manual_seed(seed)
    images = [random_image(generator, 4, objects) for objects in (0, 1, 8, 8, 30, 8)]
    images += [[images[2][0], []], [[], images[2][1]]]
    analysis = Analysis([matched(*image) for image in images], "abcd")
    correct, false, missed = pycocotools_counts(images, 4, analysis.threshold).T
    rows = analysis.per_class()
    assert [(row["false"], row["missed"]) for row in rows] == list(zip(false, missed, strict=True))
    assert [row["precision"] for row in rows] == pytest.approx(correct / (correct + false))
    assert [row["recall"] for row in rows] == pytest.approx(correct / (correct + missed))

    matrix = np.zeros((5, 5), int)
    for pair, number in analysis.confusion().items():
        matrix[pair] = number
    assert (matrix.diagonal()[:4] == correct).all()
    assert (matrix.sum(0)[:4] == correct + false).all()
    assert (matrix.sum(1)[:4] == correct + missed).all()
    for index in range(4, 100, 19):
        hits, *errors = pycocotools_counts(images, 4, THRESHOLDS[index]).sum(0)
        f1 = 2 * hits / (2 * hits + sum(errors))
        assert analysis.overall["f1"][index] == pytest.approx(f1)
        assert f1 <= analysis.summary()["f1"]


def square(x):
    return [x, 20, x + 20, 40]


def test_a_case_worked_by_hand(tmp_path):
    cat, dog, path = 0, 1, tmp_path / "a.png"
    Image.new("RGB", (640, 64)).save(path)
    truth = [(square(x), label, False) for x, label in ((0, cat), (100, cat), (200, dog))]
    detections = [
        (square(1), cat, 0.9),  # correct
        (square(2), cat, 0.8),  # a second one of the same cat
        (square(100), dog, 0.7),  # a cat taken for a dog; the real dog is missed
        (square(410), cat, 0.7),  # in a crowd
        (square(300), dog, 0.205),  # below the best threshold
    ]
    messy = matched([*truth, ([400, 0, 500, 60], cat, True)], detections, path)
    clean = matched([(square(0), dog, False)], [(square(0), dog, 0.605)])
    analysis = Analysis([clean, messy], ("cat", "dog"))
    # F1 is best, 2·2 / (4 + 4), at all of 0.21 to 0.60.
    assert analysis.summary() == {"score": 0.41, "precision": 0.5, "recall": 0.5, "f1": 0.5}
    pairs = [(cat, cat), (NOTHING, cat), (cat, dog), (dog, NOTHING), (dog, dog)]
    assert analysis.confusion() == Counter(pairs)
    assert [image.path for image in analysis.worst(5)] == [str(path)]
    counts = pictures.error_picture(analysis, messy)["counts"]
    assert counts == {"correct": 1, "false": 1, "wrong class": 1, "missed": 1}


def report(path, analysis, curves=None):
    facts = {"split": "val", "images": 1, "trained_on": {"scored": 0}, "per_class": {}}
    facts |= {"metrics": {"vqa/accuracy": 0.5}, "best_threshold": analysis and analysis.summary()}
    write_report(path, {"Checkpoint": "</title><script>"}, facts, analysis, curves or Curves())
    return Page(path)


def test_names_stay_text(tmp_path):
    classes = ("<script>alert(1)</script>", '" onload="x {{ 7*7 }} $\\bad{$', "кот &amp;")
    path = tmp_path / '"><img src=x onerror=x>\udcff.png'
    Image.new("RGB", (200, 200)).save(path)
    image = matched(*random_image(torch.Generator().manual_seed(0), 3), path)
    page = report(tmp_path / "r.html", Analysis([image], classes))
    assert set(classes) | {path.name.replace("\udcff", "?")} <= set(page.text)
    assert not page.tags["script"] and len(page.addresses) == 3
    assert all(address.startswith("data:image/") for address in page.addresses)


def test_it_stays_small_with_many_classes_and_images(tmp_path):
    Image.new("RGB", (200, 200)).save(tmp_path / "a.png")
    generator, classes = torch.Generator().manual_seed(0), [f"class {n}" for n in range(1200)]
    images = [matched(*random_image(generator, 1200), tmp_path / "a.png") for _ in range(1000)]
    page = report(tmp_path / "r.html", Analysis(images * 5, classes))
    assert set(classes) <= set(page.text) and "1,180 others" in page.text
    assert page.tags["figure"] == 12 and (tmp_path / "r.html").stat().st_size < 1_000_000


def test_a_model_that_finds_nothing_or_does_not_detect(tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    blind = Analysis([matched([(square(0), 0, False)], [], tmp_path / "a.png")], ("cat",))
    assert blind.summary() is None
    assert "No detection is correct" in " ".join(report(tmp_path / "r.html", blind).text)
    page = report(tmp_path / "r.html", None, Curves({"train/loss": [(1, 2.0)]}))
    assert {"vqa/accuracy", "0.500", "Training"} <= set(page.text) and page.tags["img"] == 1


def test_train_and_test_leave_reports_and_replace_none(trained, shapes, tmp_path, monkeypatch):
    assert {"Training", "Confusion matrix", "circle"} <= set(
        Page(trained["validation"]["report"]).text
    )
    opened, read = [], pictures.read_image
    monkeypatch.setattr(pictures, "read_image", lambda path: opened.append(path) or read(path))
    words = ["test", shutil.copy(trained["checkpoint"], tmp_path), "--data", shapes]
    runs = [result(*words), result(*words), result(*words, "--out", tmp_path / "a/b.html")]
    names = ["best-test.html", "best-test-2.html", "a/b.html"]
    assert [run["report"] for run in runs] == [str(tmp_path / name) for name in names]
    page = Page(runs[0]["report"])
    assert len(opened) == 3 * page.tags["figure"] <= 36
    assert {"Training", f"{runs[0]['metrics']['coco/bbox_mAP']:.3f}"} <= set(page.text)
    assert "Cannot write" in refusal(*words, "--out", tmp_path / "best.pth")


def test_tensorboard_works_by_config(shapes, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = result(
        *("train", "yolor-tiny", "--data", shapes, "--out", tmp_path, "--size", 64, "--epochs", 1),
        *("--cfg-options", "visualizer.vis_backends.0.type=TensorboardVisBackend"),
    )
    (file,) = tmp_path.rglob("events.out.tfevents.*")
    logged = events.EventAccumulator(str(file)).Reload()
    history = Curves.stored_in(read_checkpoint(run["checkpoint"])["meta"]).history
    assert logged.Scalars("coco/bbox_mAP")[0].value == pytest.approx(
        history["val/coco/bbox_mAP"][0][1]
    )
    assert logged.Scalars("loss")[0].value == pytest.approx(history["train/loss"][0][1], rel=1e-4)


def test_a_loop_that_counts_steps_has_curves(tmp_path):
    class Counting(BaseModel):
        def __init__(self):
            super().__init__()
            self.weight, self.calls = torch.nn.Parameter(torch.zeros(())), 0

        def forward(self, x, mode):
            self.calls += 1
            return {"loss": self.weight * 0 + self.calls}

    runner = Runner(
        Counting(),
        str(tmp_path),
        train_dataloader=torch.utils.data.DataLoader([{"x": 0}] * 201),
        train_cfg=dict(by_epoch=False, max_iters=200),
        optim_wrapper=dict(optimizer=dict(type="SGD", lr=0.1)),
        default_hooks=dict(checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=200)),
        custom_hooks=[CurvesHook()],
        cfg=Config({}),
        log_level="ERROR",
    )
    runner.train()
    curves = Curves.stored_in(read_checkpoint(tmp_path / "iter_200.pth")["meta"])
    assert curves == Curves({"train/loss": [(n, n - 0.5) for n in range(2, 201, 2)]}, "step")
    assert (tmp_path / "curves.png").exists()
