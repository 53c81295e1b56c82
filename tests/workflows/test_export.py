"""`mmunified export` on a trained detector, and the commands that take its result."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mmunified
from commands import mmunified as command
from commands import refusal, result
from exports import assert_same_detections, table
from mmunified.data.synthetic import write_shapes
from mmunified.deploy.export import graphs, onnx_format
from mmunified.deploy.export.formats import runtime


@pytest.fixture(scope="module")
def exports(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "l'été"
    for name in ("onnx", "openvino"):
        result("export", trained["checkpoint"], "--format", name, "--out", folder / name)
    return folder


@pytest.fixture(scope="module")
def checkpoint_ap(trained, shapes, tmp_path_factory):
    return ap(trained["checkpoint"], shapes, tmp_path_factory.mktemp("report"))


def ap(model, data, out):
    return result("test", model, "--data", data, "--out", out)["metrics"]["coco/bbox_mAP"]


def rewritten(exports, path, change):
    onnx = runtime("onnx", "onnx")
    model = onnx.load(exports / "onnx/model.onnx")
    description = change(json.loads(model.metadata_props[0].value))
    onnx.helper.set_model_props(model, description and {"mmunified": json.dumps(description)})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("name", ["onnx", "openvino"])
def test_an_export_scores_and_predicts_as_its_checkpoint(
    name, exports, trained, shapes, checkpoint_ap, tmp_path
):
    assert checkpoint_ap > 0.1
    assert ap(exports / name, shapes, tmp_path) == pytest.approx(checkpoint_ap, abs=0.003)
    found, wanted = (
        json.loads(Path(done["predictions"]).read_text())
        for model in (exports / name, trained["checkpoint"])
        for done in [result("predict", model, shapes / "test", "--score", 0.001, "--out", tmp_path)]
    )
    for pair in zip(found, wanted, strict=True):
        assert_same_detections(*pair, share=0.95)


def test_the_file_is_valid_and_has_free_axes(exports):
    onnx = runtime("onnx", "onnx")
    model = onnx.load(exports / "onnx/model.onnx")
    onnx.checker.check_model(model, full_check=True)
    images = model.graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param or axis.dim_value for axis in images] == ["batch", "height", "width", 3]
    assert {node.domain for node in model.graph.node} == {""}


def test_the_manuals_example_needs_no_mmunified_and_obeys_exif(exports, trained, shapes, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/export.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.S)[1]
    assert len(example.splitlines()) <= 10
    shutil.copy(exports / "onnx/model.onnx", tmp_path)
    upright, exif = Image.open(shapes / "test/0001.jpg").crop((0, 0, 96, 80)), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "photo.jpg", exif=exif, quality=100)
    guard = "import sys\nsys.modules.update(mmunified=None, torch=None)\n"
    done = subprocess.run(
        [sys.executable, "-c", guard + example],
        cwd=tmp_path,
        env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    printed = [re.sub(r"[][,]", " ", line).split() for line in done.stdout.splitlines()]
    found = [dict(label=a, score=float(b), box=list(map(float, c))) for a, b, *c in printed]
    for model in (trained["checkpoint"], exports / "openvino"):
        assert_same_detections({"detections": found}, mmunified.load(model)(tmp_path / "photo.jpg"))
    best = table(mmunified.load(trained["checkpoint"])(upright))[0]
    np.testing.assert_allclose(found[0]["box"], best[1:], atol=2)


def test_size_changes_what_the_network_sees(trained, shapes, tmp_path):
    result("export", trained["checkpoint"], "--size", 64, "--out", tmp_path / "m.onnx")
    options = {"test_dataloader.dataset.pipeline.2.size": 64}
    image = Image.open(shapes / "test/0001.jpg").resize((64, 48))
    export, model = (
        mmunified.load(tmp_path / "m.onnx"),
        mmunified.load(trained["checkpoint"], None, options),
    )
    assert export.input_side == 64
    assert_same_detections(export(image, 0.01), model(image, 0.01))


def test_int8_keeps_the_ap_or_is_not_kept(trained, tmp_path, monkeypatch):
    write_shapes(data := tmp_path / "data", {"train": 32, "val": 150}, size=96, seed=1)
    words = "export", trained["checkpoint"], "--int8", "--data", data, "--out"
    done = result(*words, tmp_path / "m.xml", "--max-loss", 0.03)  # Few images give a coarse AP.
    assert (tmp_path / "m.bin").stat().st_size < Path(trained["checkpoint"]).stat().st_size / 3
    assert done["AP"]["float32"] > 0.1
    assert ap(tmp_path / "m.xml", data, tmp_path) == pytest.approx(done["AP"]["int8"])

    def as_before(source, path, *calibration):
        shutil.copy(tmp_path / "m.xml", path)
        shutil.copy(tmp_path / "m.bin", path.with_suffix(".bin"))

    monkeypatch.setattr("mmunified.deploy.export.openvino_format.quantise", as_before)
    scores = iter([0.5, 0.48])
    monkeypatch.setattr("mmunified.workflows.quantising.Quantiser._ap", lambda *_: next(scores))
    assert "from 0.500 to 0.480" in refusal(*words, tmp_path / "worse/m.xml")
    assert not (tmp_path / "worse").exists()


def test_a_graph_that_kept_its_traced_size_leaves_no_file(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "as_vector", lambda sizes: torch.tensor(list(map(int, sizes))))
    message = refusal("export", trained["checkpoint"], "--out", tmp_path / "new/m.onnx")
    assert "differs from PyTorch" in message and "2 images of 641x389" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file, beside", [("m.onnx", "m.onnx.data"), ("m.xml", "m.bin")])
def test_large_weights_travel_beside_the_graph(
    file, beside, exports, trained, shapes, tmp_path, monkeypatch
):
    monkeypatch.setattr(onnx_format, "LARGEST_WEIGHTS", 1000)
    result("export", trained["checkpoint"], "--out", tmp_path / "a" / file)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert {path.name for path in moved.iterdir()} == {file, beside}
    assert (moved / file).stat().st_mode == (moved / beside).stat().st_mode
    assert (moved / file).stat().st_size < (moved / beside).stat().st_size / 5
    image = shapes / "test/0001.jpg"
    assert_same_detections(*(mmunified.load(x)(image) for x in (moved / file, exports / "onnx")))
    (moved / beside).unlink()
    assert "all of its files" in refusal("predict", moved / file, image, "--out", tmp_path / "c")


@pytest.mark.parametrize(
    "words, message",
    [
        (("--out", "m.onnx", "--format", "openvino"), "end in .xml"),
        (("--out", "m.pth"), "end in .onnx"),
        (("--out", "m.onnx", "--int8", "--data", "."), "needs --format openvino"),
        (("--out", "m.xml", "--int8"), "--data to calibrate"),
        (("--out", "m.onnx", "--given-proposals"), "for Fast R-CNN"),
        (("--out", "m.onnx", "--cfg-options", "model.test_cfg.views=[(1,True)]"), "test_cfg.views"),
        (("--out", "taken.xml"), "taken.bin exists"),
        (("--out", "taken.bin/m.onnx"), "Cannot write"),
    ],
)
def test_mistakes_are_named(words, message, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("taken.bin").touch()
    assert message in refusal("export", trained["checkpoint"], *words)
    assert os.listdir() == ["taken.bin"]


def test_a_missing_runtime_names_its_extra(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    message = refusal("export", trained["checkpoint"], "--out", tmp_path / "m.xml")
    assert "pip install '.[openvino]'" in message


def test_an_exports_settings_are_fixed(exports, shapes):
    options = "--data", shapes, "--cfg-options", "model.test_cfg.max_per_img=5"
    assert "fixed in an export" in refusal("test", exports / "onnx", *options)
    assert "use 'detection'" in refusal("test", exports / "onnx", "--data", shapes, "--task", "vg")
    assert "an export already" in refusal("export", exports / "onnx", "--out", exports / "again")


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda about: {**about, "version": 2}, "newer mmunified"),
        (lambda about: {**about, "task": None}, "is damaged"),
        (lambda about: {}, "not made by"),
        (lambda about: {**about, "evaluator": [{"type": "os.getcwd"}]}, "os.getcwd"),
    ],
)
def test_a_strange_description_is_refused(change, message, exports, shapes, tmp_path):
    path = rewritten(exports, tmp_path / "m.onnx", change)
    assert message in refusal("test", path, "--data", shapes)


@pytest.mark.parametrize("file", ["onnx/model.onnx", "openvino/model.xml"])
def test_a_file_that_was_cut_short_is_named(file, exports, tmp_path):
    path = tmp_path / Path(file).name
    assert "does not exist" in refusal("bench", path)
    path.write_bytes((exports / file).read_bytes()[:5000])
    assert f"Cannot load {path}" in refusal("bench", path)


def test_an_engine_from_elsewhere_is_not_run(exports, tmp_path):
    model = runtime("onnx", "onnx").load(exports / "onnx/model.onnx")
    (tmp_path / "m.engine.json").write_text(model.metadata_props[0].value)
    (tmp_path / "m.engine").write_bytes(b"compiled code")
    assert "built elsewhere" in refusal("bench", tmp_path / "m.engine")


@pytest.mark.gpu
def test_a_tensorrt_engine_scores_as_its_checkpoint(trained, shapes, checkpoint_ap, tmp_path):
    pytest.importorskip("tensorrt")
    result("export", trained["checkpoint"], "--format", "tensorrt", "--out", tmp_path)
    assert ap(tmp_path, shapes, tmp_path) == pytest.approx(checkpoint_ap, abs=0.003)


@pytest.mark.skipif(sys.platform != "linux", reason="OpenVINO sets a signal stack only there")
def test_signals_arrive_after_two_openvino_models_are_freed(exports):
    program = """
import signal, sys
from mmunified.deploy.export.openvino_format import start

first, second = (start(sys.argv[1], False) for _ in range(2))
del first, second
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""
    command = [sys.executable, "-c", program, exports / "openvino/model.xml"]
    assert subprocess.check_output(command, text=True).split() == ["handled"]


def test_the_runtimes_report_to_nobody(monkeypatch):
    for variable in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"):
        monkeypatch.delenv(variable, raising=False)
    telemetry = runtime("openvino_telemetry", "openvino").Telemetry
    assert telemetry.opted_out_by_env() and os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_bench_gives_each_stage_its_own_time(exports, trained, monkeypatch):
    """On a clock that only reading, the head and NMS move."""
    from mmunified.workflows import bench
    from mmunified.yolor import head

    now = [0.0]

    def taking(seconds, function):
        def timed(*args):
            now[0] += seconds
            return function(*args)

        return timed

    monkeypatch.setattr(bench, "_now", lambda: now[0])
    monkeypatch.setattr(bench, "read_image", taking(0.002, bench.read_image))
    monkeypatch.setattr(head, "best_after_nms", taking(0.003, head.best_after_nms))
    monkeypatch.setattr(head.YOLORHead, "forward", taking(0.010, head.YOLORHead.forward))
    found = result("bench", trained["checkpoint"], "--seconds", 0, "--batch-size", 2)
    wanted = {"reading": 2, "preparing": 0, "network": 5, "post-processing": 3, "total": 10}
    assert (found["milliseconds"], found["per_second"]) == (
        pytest.approx(wanted),
        pytest.approx(100),
    )
    assert "by openvino on cpu" in command("bench", exports / "openvino", "--seconds", 0)[1]
