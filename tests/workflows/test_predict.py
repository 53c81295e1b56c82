import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from PIL import Image

import mmunified
from commands import mmunified as command
from commands import refusal, result
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint


@pytest.fixture(scope="module")
def predictor(trained):
    return mmunified.load(trained["checkpoint"])


def boxes(entry):
    return np.array([one["box"] for one in entry["detections"]])


@pytest.mark.legacy
def test_every_interface_gives_the_same_boxes(trained, predictor, shapes, tmp_path):
    path = shapes / "test" / "0001.jpg"
    wanted = boxes(predictor(path))
    assert len(wanted)
    array = cv2.imread(str(path))
    images = [
        str(path),
        array,
        Image.fromarray(array[..., ::-1]),
        np.dstack([array, array[..., 0]]),
    ]
    found = [boxes(entry) for entry in predictor(images)]

    result("predict", trained["checkpoint"], path, "--out", tmp_path)
    found.append(boxes(json.loads((tmp_path / "predictions.json").read_text())[0]))
    model = init_detector(trained["config"], trained["checkpoint"], device="cpu")
    for image in (str(path), array):
        found.append(inference_detector(model, image).pred_instances.bboxes[: len(wanted)])
    inferencer = DetInferencer(weights=trained["checkpoint"], device="cpu", show_progress=False)
    found.append(inferencer(str(path))["predictions"][0]["bboxes"][: len(wanted)])
    for one in found:
        np.testing.assert_allclose(one, wanted, atol=0.02)


def test_boxes_are_in_the_original_pixels(predictor, shapes):
    image = cv2.imread(str(shapes / "test" / "0001.jpg"))[:80]
    larger = image.repeat(3, axis=0).repeat(3, axis=1)
    np.testing.assert_allclose(boxes(predictor(larger)), 3 * boxes(predictor(image)), atol=0.01)


def test_an_array_that_is_no_image_is_refused(predictor):
    with pytest.raises(UserError, match=r"\(3, 50, 60\)"):
        predictor(np.zeros((3, 50, 60), np.uint8))
    with pytest.raises(UserError, match="not Tensor"):
        predictor(torch.zeros(3, 50, 60))


def test_folders_keep_their_structure_and_survive_a_bad_file(trained, shapes, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        shutil.copy(shapes / "test" / "0001.jpg", tmp_path / name / "same.JPG")
    (tmp_path / "a" / "broken.png").write_text("not an image")
    for _ in range(2):  # The second run must not take the first one's pictures for inputs.
        status, out, err = command(
            "predict", trained["checkpoint"], tmp_path, "--out", tmp_path / "out"
        )
        assert status == 1 and "broken.png" in err and "in 2 images" in out
    pictures = sorted(p.relative_to(tmp_path).as_posix() for p in tmp_path.glob("out/*/*"))
    assert pictures == ["out/a/same.JPG", "out/b/same.JPG"]


def test_inputs_are_never_overwritten(trained, shapes):
    assert "change --out" in refusal(
        "predict", trained["checkpoint"], shapes / "test", "--out", shapes / "test"
    )


@pytest.mark.parametrize("task", ["labels", "embedding"])
def test_other_tasks_are_scored_and_written(task, shapes, tmp_path):
    run = result(
        "train",
        f"yolor-tiny-{task}",
        "--data",
        shapes,
        "--out",
        tmp_path,
        "--size",
        64,
        "--epochs",
        1,
    )
    assert 0 < next(v for k, v in run["validation"]["metrics"].items() if k.startswith(task)) <= 1
    result("predict", run["checkpoint"], shapes / "test", "--out", tmp_path / "out", "--score", 0)
    entry = json.loads((tmp_path / "out/predictions.json").read_text())[0]
    if task == "labels":
        assert {one["label"] for one in entry["labels"]} == {"circle", "square", "triangle"}
    else:
        assert np.linalg.norm(entry["embedding"]) == pytest.approx(1, abs=1e-5)


def test_a_checkpoints_config_is_never_run(trained, shapes, tmp_path):
    checkpoint, marker = read_checkpoint(trained["checkpoint"]), tmp_path / "ran"
    checkpoint["meta"]["cfg"] += f"\nx = open({str(marker)!r}, 'w')\n"
    torch.save(checkpoint, tmp_path / "last.pth")
    (tmp_path / "config.py").write_text(checkpoint["meta"]["cfg"])
    for words in (
        ["predict", tmp_path / "last.pth", shapes / "test", "--out", tmp_path],
        ["test", tmp_path / "last.pth", "--data", shapes],
        ["train", "yolor-tiny", "--data", shapes, "--out", tmp_path, "--resume"],
    ):
        assert "not plain data" in refusal(*words)
    assert not marker.exists()


def test_a_users_own_hook_is_not_needed_to_predict(trained, predictor, shapes, tmp_path):
    checkpoint = read_checkpoint(trained["checkpoint"])
    checkpoint["meta"]["cfg"] += "\ncustom_hooks = [dict(type='MyHook')]\n"
    torch.save(checkpoint, tmp_path / "best.pth")
    image = shapes / "test" / "0001.jpg"
    assert mmunified.load(tmp_path / "best.pth")(image) == predictor(image)
