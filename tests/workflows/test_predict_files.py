import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from commands import mmunified, refusal, result
from mmunified.data import read_data
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.workflows.prediction.coco_ids import CocoIds
from mmunified.workflows.prediction.sources import find_sources
from mmunified.workflows.writing import JsonList


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def load(path):
    return json.loads(Path(path).read_text())


def average_precision(annotations, results):
    truth = COCO(annotations)
    truth.dataset["info"] = {}
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


@pytest.mark.parametrize(
    "patterns, wanted",
    [
        (["*.jpg"], ["[x].jpg", "a.jpg"]),
        (["**/a.*"], ["a.jpg", "sub/a.PNG"]),
        (["s*"], ["sub/a.PNG", "sub/v.mp4"]),
        (["**"], ["[x].jpg", "a.jpg", "sub/a.PNG", "sub/v.mp4"]),
        (["[x].jpg"], ["[x].jpg"]),
        (["sub/v.mp4", "sub", "sub/../sub/*"], ["sub/v.mp4", "sub/a.PNG"]),
    ],
)
def test_patterns_give_each_image_and_video_once(patterns, wanted, tmp_path):
    touch(tmp_path, "a.jpg", "a.txt", "[x].jpg", "sub/a.PNG", "sub/v.mp4", "out/a.jpg")
    sources = find_sources([tmp_path / one for one in patterns], tmp_path / "out")
    assert [source.path for source in sources] == [tmp_path / name for name in wanted]


def test_a_pattern_that_matches_nothing_is_named(tmp_path):
    assert "*.jpeg" in refusal("predict", "any.pth", tmp_path / "*.jpeg", "--out", tmp_path)


@pytest.mark.parametrize("seed", range(10))
def test_outputs_are_distinct_and_inside_the_folder(seed, tmp_path, monkeypatch):
    parts = ("", "x/", "X/", "../", "../y/"), ("a", "A", "a-2", "a.bmp"), (".jpg", ".JPG", ".bmp")
    rng = np.random.default_rng(seed)
    names = sorted({"".join(map(rng.choice, parts)) for _ in range(30)})
    touch(tmp_path / "here", *names)
    monkeypatch.chdir(tmp_path / "here")
    sources = find_sources(names, Path("out"))
    for paths in ([s.picture for s in sources], [s.stem for s in sources]):
        assert len({str(path).lower() for path in paths}) == len(names)
        assert not any(path.is_absolute() or ".." in path.parts for path in paths)


@pytest.mark.parametrize("kind, file", [("yolo", "labels/a.txt"), ("coco", "results.json")])
def test_someone_elses_labels_are_not_replaced(kind, file, tmp_path):
    touch(tmp_path, "images/a.jpg", f"{kind}/{file}")
    options = "--out", tmp_path, "--no-pictures", "--format", kind
    assert "would be overwritten" in refusal("predict", "any.pth", tmp_path / "images", *options)


def test_someone_elses_images_are_not_replaced(tmp_path):
    touch(tmp_path, "day/a.jpg", "night/a.jpg")
    message = refusal("predict", "any.pth", tmp_path / "day", "--out", tmp_path / "night")
    assert "a.jpg would be overwritten" in message


def test_coco_results_score_as_the_test_does(trained, shapes, tmp_path):
    own = shapes / "test/annotations.json"
    other = load(own)  # the same labels, as another tool numbers and spells them
    for image in other["images"]:
        image.update(id=900 - 7 * image["id"], file_name=f"test\\{image['file_name']}")
    for category in other["categories"]:
        category.update(id=30 - 10 * category["id"], name=category["name"].upper())
    for one in other["annotations"]:
        one.update(image_id=900 - 7 * one["image_id"], category_id=30 - 10 * one["category_id"])
    (tmp_path / "other.json").write_text(json.dumps(other))

    tested = result("test", trained["checkpoint"], "--data", shapes, "--out", tmp_path)
    words = ["predict", trained["checkpoint"], shapes / "test", "--score", 0, "--no-pictures"]
    for annotations, options in (
        (own, ["--format", "coco"]),
        (tmp_path / "other.json", ["--annotations", tmp_path / "other.json"]),
    ):
        results = result(*words, "--out", tmp_path / "out", *options)["coco"]
        wanted = pytest.approx(tested["metrics"]["coco/bbox_mAP"], abs=0.003)
        assert average_precision(annotations, results) == wanted
        assert COCO(tmp_path / "out/coco/images.json").loadRes(results).anns
    assert not list(tmp_path.rglob("*.jpg"))


def test_ids_follow_the_folders_and_doubt_is_refused(tmp_path):
    touch(tmp_path, "a/1.jpg", "b/1.jpg", "b/new.jpg")
    sources, file = find_sources([tmp_path], tmp_path / "out"), tmp_path / "c.json"

    def ids(*names):
        images = [{"id": f"#{n}", "file_name": name} for n, name in enumerate(names)]
        document = {"images": images, "categories": [{"id": 0, "name": "Cat"}]}
        file.write_text(json.dumps(document), "utf-8-sig")
        return CocoIds.from_file(file, sources, ("dog", "cat"))

    images = {tmp_path / "a/1.jpg": "#1", tmp_path / "b/1.jpg": "#0"}
    assert ids("C:\\data\\b\\1.JPG", "a/1.jpg") == CocoIds(images, {"cat": 0})
    for names, message in (
        (["1.jpg"], "both fit image #0"),
        (["x/1.jpg", "y/1.jpg"], "several images"),
        (["2.jpg"], "none of the inputs"),
        ([None], "not a COCO file"),
    ):
        with pytest.raises(UserError, match=message):
            ids(*names)
    assert CocoIds.by_convention(sources[:2], ("cat",), [7]) == CocoIds(None, {"cat": 7})


def test_yolo_files_read_back_as_the_same_boxes(trained, shapes, tmp_path):
    run = result(
        "predict", trained["checkpoint"], shapes / "test", "--out", tmp_path, "--format", "yolo"
    )
    shutil.copytree(
        shapes / "test", tmp_path / "yolo/images", ignore=lambda *_: ["annotations.json"]
    )
    data = read_data(run["yolo"])
    samples = {sample.path.name: sample.instances for sample in data.split("all")}
    assert run["detections"] > 10
    for entry in load(run["predictions"]):
        read, found = samples[Path(entry["file"]).name], entry["detections"]
        assert [data.classes[label] for label in read["label"]] == [d["label"] for d in found]
        np.testing.assert_allclose(
            read["bbox"].ravel(), np.ravel([d["box"] for d in found]), atol=0.01
        )


def test_class_names_lead_nowhere(trained, shapes, tmp_path):
    checkpoint = read_checkpoint(trained["checkpoint"])
    classes = ("../../up", "two\nlines", '"{$x^}<b>')
    checkpoint["meta"]["dataset_meta"]["classes"] = classes
    torch.save(checkpoint, tmp_path / "a.pth")
    out = tmp_path / "deep/er/out"
    run = result(
        "predict", tmp_path / "a.pth", shapes / "test", "--out", out, "--format", "coco", "yolo"
    )
    assert {d["label"] for e in load(run["predictions"]) for d in e["detections"]} <= set(classes)
    assert len((out / "yolo/classes.txt").read_text().splitlines()) == 3
    assert [p.name for p in tmp_path.rglob("*") if p.is_file() and out not in p.parents] == [
        "a.pth"
    ]


def test_tiles_are_suggested_and_can_be_asked_for(trained, shapes, tmp_path):
    Image.open(shapes / "test/0001.jpg").resize((400, 100)).save(tmp_path / "wide.jpg")
    words = ["predict", trained["checkpoint"], tmp_path / "wide.jpg", "--out", tmp_path / "out"]
    assert "--tile 96 finds" in mmunified(*words)[2]
    assert "1 images (1 in tiles)" in mmunified(*words, "--tile", 96)[1]


def test_a_scan_longer_than_any_jpeg_is_drawn(trained, tmp_path):
    Image.new("RGB", (70_000, 30)).save(tmp_path / "scan.tif")
    result("predict", trained["checkpoint"], tmp_path, "--out", tmp_path / "out", "--tile", 0)
    with Image.open(tmp_path / "out/scan.tif.jpg") as drawn:
        assert drawn.size == (65_500, 28)


def test_a_full_disk_leaves_the_list_valid(tmp_path):
    items = JsonList(tmp_path / "a.json")
    items.extend([])
    items.extend([{"a": 1}])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot write"):
            items.extend([{"a": "x" * 200}])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load(items.path) == [{"a": 1}]
