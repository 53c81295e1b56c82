"""No command runs code from a file, or writes where one tells it to. Each trap makes a folder."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from mmdet.registry import MODELS
from mmengine import Config, DefaultScope
from mmengine.runner import CheckpointLoader

import mmunified as package
from commands import mmunified, refusal, result
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.runner import quiet_runner
from mmunified.host.safe_config import config_text, parse_config

STORED = Path(__file__).parent / "stored"
MARKER = "ran"
CODE = f"__import__('os').mkdir('{MARKER}')"


class Call:
    def __reduce__(self):
        return os.mkdir, (MARKER,)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Has a run's last.pth, config.py and data."""
    shutil.unpack_archive(STORED / "format-1-run.zip", tmp_path)
    shutil.copy(STORED / "shapes.jpg", tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    assert not Path(MARKER).exists()


def changed(text, changes):
    cfg = parse_config(text)
    cfg.merge_from_dict(changes)
    return config_text(cfg)


def with_settings(changes):
    return lambda text: changed(text, changes)


def as_first_part(**settings):
    return with_settings({"model.data_preprocessor": {"_delete_": True, **settings}})


def with_teacher(text):
    Path("teacher.py").write_text(CODE)
    parts = dict(backbone=dict(type="ResNet", depth=18), neck=None, teacher_config="teacher.py")
    parts["bbox_head"] = dict(type="RetinaHead", num_classes=1, in_channels=8, feat_channels=8)
    return as_first_part(type="KnowledgeDistillationSingleStageDetector", **parts)(text)


def with_bytes_to_evaluate(text):
    assigner = dict(type="CameraMotionCompensation", warp_mode="CODE")
    head = dict(num_classes=1, in_channels=[8] * 3, train_cfg=dict(assigner=assigner))
    return as_first_part(type="YOLORHead", **head)(text).replace("'CODE'", repr(CODE.encode()))


# Each changes a config's text.
TRAPS = {
    "statement": lambda text: f"{text}\n{CODE}\n",
    "dotted type": as_first_part(type="os.mkdir", path=MARKER),
    "teacher": with_teacher,
    "bytes": with_bytes_to_evaluate,
}
# Each with the stored model that it could work on.
COMMANDS = [
    ("multipath", "test FILE --data data"),
    ("multipath", "predict FILE shapes.jpg"),
    ("multipath", "export FILE --out out.onnx"),
    ("multipath", "bench FILE"),
    ("multipath", "compress FILE --out out.pth"),
    ("multipath", "ensemble FILE FILE --out out.pth"),
    ("multipath", "proposals FILE --data data --out out.pkl"),
    ("multipath", "proposals selective-search --data data --out out.pkl --detector FILE"),
    ("multipath", "plot-implicit FILE"),
    ("multipath", "convert FILE out.pth"),
    ("cpc", "probe FILE --data data"),
    ("cpc", "test FILE --data data"),
    ("unit", "train unit-lite --data data --out out --weights FILE"),
]
RESUME = "train", "yolor-tiny", "--data", "data", "--out", ".", "--resume"


def trapped(source, change=None, **meta):
    checkpoint = read_checkpoint(source)
    checkpoint["meta"] |= meta | ({"cfg": change(checkpoint["meta"]["cfg"])} if change else {})
    torch.save(checkpoint, "trap.pth")
    return "trap.pth"


@pytest.mark.legacy
@pytest.mark.parametrize("trap", ["pickle", *TRAPS])
def test_every_command_refuses_a_checkpoint_with_code(trap):
    for model, command in COMMANDS:
        meta = {"extra": Call()} if trap == "pickle" else {}
        file = trapped(STORED / f"format-1-{model}.pth", TRAPS.get(trap), **meta)
        message = refusal(*command.replace("FILE", file).split())
        if not command.startswith(("convert", "export")):  # They may object to more than the trap.
            assert any(why in message for why in ("run code", "was not run", "not a registered"))
    with pytest.raises(UserError):
        package.load(file)


@pytest.mark.parametrize("trap", TRAPS)
def test_the_traps_spring_in_mmengine(trap):
    text = TRAPS[trap](Path("config.py").read_text())
    with pytest.raises(Exception), DefaultScope.overwrite_default_scope("mmdet"):  # noqa: B017
        MODELS.build(Config.fromstring(text, ".py").model.data_preprocessor)
        raise RuntimeError("Whatever follows the trap may fail")
    os.rmdir(MARKER)


WRITERS = {
    "metric": {"val_evaluator": {"_delete_": True, "type": "DumpProposals", "output_dir": MARKER}},
    "results": {"val_evaluator.outfile_prefix": f"{MARKER}/found"},
    "pictures": {"visualizer.vis_backends": [{"type": "LocalVisBackend", "save_dir": MARKER}]},
}


@pytest.mark.parametrize("trap", [*TRAPS, *WRITERS])
def test_resuming_refuses_a_config_with_code_or_places(trap):
    change = TRAPS.get(trap) or with_settings(WRITERS[trap])
    Path("config.py").write_text(change(Path("config.py").read_text()))
    assert any(why in refusal(*RESUME) for why in ("run code", "was not run", "not a registered"))


@pytest.mark.legacy
def test_a_downloaded_checkpoint_is_read_as_data(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")
    cache = Path("torch/hub/checkpoints")  # A file that is here is not fetched.
    cache.mkdir(parents=True)
    torch.save({"state_dict": {}, "meta": Call()}, cache / "trap.pth")
    shutil.copy("last.pth", cache / "sound.pth")
    train = ["train", "yolor-tiny", "--data", "data", "--epochs", 1, "--size", 64, "--cfg-options"]
    assert "could run code" in refusal(*train, "load_from=http://localhost/trap.pth", "--out", "a")
    with quiet_runner(Config(dict(model=dict(type="mmdet.ResNet", depth=18), work_dir="b"))):
        found = CheckpointLoader.load_checkpoint("http://localhost/sound.pth")
    torch.testing.assert_close(found["state_dict"], read_checkpoint("last.pth")["state_dict"])


@pytest.mark.legacy
def test_resuming_runs_nothing_from_the_checkpoint():
    shutil.copy("last.pth", "good.pth")
    os.replace(trapped("good.pth", extra=Call()), "last.pth")
    assert "run code" in refusal(*RESUME)
    os.replace(trapped("good.pth", TRAPS["statement"], config=CODE), "last.pth")
    assert result(*RESUME)["epochs"] == 3


def test_a_run_resumes_with_the_places_that_its_command_repeats():
    Path("config.py").write_text(
        changed(Path("config.py").read_text(), {"val_evaluator.outfile_prefix": "found"})
    )
    result(*RESUME, "--cfg-options", "val_evaluator.outfile_prefix=found")
    assert json.loads(Path("found.bbox.json").read_text())


def test_a_stored_model_is_used_without_its_places():
    changes = {
        "test_evaluator": [
            {"type": "FastCocoMetric", "outfile_prefix": f"{MARKER}/found"},
            {"type": "DumpProposals", "output_dir": MARKER},
        ],
        "test_dataloader.dataset.pipeline.0.backend_args": {"backend": "lmdb", "db_path": MARKER},
    }
    plain = STORED / "format-1.pth"
    found, wanted = (
        result("test", file, "--data", "data", "--out", "out")["metrics"]
        for file in (trapped(plain, with_settings(changes)), plain)
    )
    assert found == wanted


@pytest.mark.parametrize(
    "model, changes, cause",
    [
        ("format-1", {"model.variant.widths": (8, 8, 16, 16, 2**17)}, "far larger model"),
        ("format-1", {"test_dataloader.dataset.pipeline.2.size": 10**6}, "over the limit"),
        ("format-1-unit", {"model.text_encoder.architecture": None}, "BERT's settings"),
    ],
)
def test_a_config_cannot_fill_memory_or_fetch_a_model(model, changes, cause):
    file = trapped(STORED / f"{model}.pth", with_settings(changes))
    assert cause in refusal("predict", file, "shapes.jpg")
    assert cause in refusal("test", file, "--data", "data")


@pytest.mark.legacy
@pytest.mark.parametrize(
    "command",
    [
        "proposals trap.pkl --data data",
        "test MODEL --data data --proposals trap.pkl",
        "predict MODEL shapes.jpg --proposals trap.pkl",
        "compress MODEL --out out.pth --ranks 1 1 --data data --proposals trap.pkl",
        "train multipath-lite --scratch --data data --out out --proposals trap.pkl",
    ],
)
def test_every_command_refuses_proposals_with_code(command):
    Path("trap.pkl").write_bytes(pickle.dumps({"train/0001.jpg": Call()}))
    shutil.copy(STORED / "format-1-multipath.pth", "MODEL")
    assert "run code" in refusal(*command.split())


def test_an_exports_description_names_no_code_or_place():
    import onnx

    model = onnx.load(STORED / "format-1.onnx")
    (entry,) = model.metadata_props

    def described(*metrics):
        entry.value = json.dumps(json.loads(entry.value) | {"evaluator": metrics})
        onnx.save(model, "trap.onnx")
        return "test", "trap.onnx", "--data", "data"

    assert "not a registered" in refusal(*described({"type": "os.mkdir", "path": MARKER}))
    writer = {"type": "DumpProposals", "output_dir": MARKER}
    assert "coco/bbox_mAP" in result(*described({"type": "FastCocoMetric"}, writer))["metrics"]


@pytest.mark.parametrize("place", ["../weights", "{}/weights"])
def test_an_export_reads_no_weights_outside_its_folder(place, tmp_path):
    import onnx

    model = onnx.load(STORED / "format-1.onnx")
    tensor = max(model.graph.initializer, key=lambda one: len(one.raw_data))
    Path("weights").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, place.format(tmp_path))
    tensor.ClearField("raw_data")
    Path("inner").mkdir()
    Path("inner/model.onnx").write_bytes(model.SerializeToString())
    assert "Cannot load" in refusal("predict", "inner", "shapes.jpg")


def test_names_stay_text_from_training_to_prediction():
    names = ["../../ran/''' " + CODE, "<script>{{fileDirname}}$\\frac$", "\x9b2J猫"]
    for file in Path("data").glob("*/annotations.json"):
        labels = json.loads(file.read_text())
        for category, name in zip(labels["categories"], names, strict=True):
            category["name"] = name
        first = labels["images"][0]
        awkward = "<b>$^$ {{a}}\x1b[2J.jpg"
        file.with_name(first["file_name"]).rename(file.with_name(awkward))
        first["file_name"] = awkward
        file.write_text(json.dumps(labels))
    Path("data/val/broken\x1b[2J.jpg").write_text("not an image")
    before = set(Path().rglob("*"))
    printed = ""
    for command in (
        "check data --out out/check",
        "train yolor-tiny --data data --out out/run --size 32 --epochs 1",
        "predict out/run/best.pth data/val --out out/found --score 0 --format coco yolo",
        "plot-implicit out/run/best.pth --out out/implicit.png",
    ):
        status, *texts = mmunified(*command.split())
        assert status == command.startswith("predict"), texts
        printed += "".join(texts)
    assert not [line for line in printed.splitlines() if {"\x1b", "\x9b"} & set(line)]
    assert "\\x9b2J猫" in printed and "broken\\x1b[2J.jpg" in printed
    assert all(path.parts[0] == "out" for path in set(Path().rglob("*")) - before)
    assert (
        "<script>" not in (page := Path("out/run/report.html").read_text()) and "<b>$" not in page
    )
    stored = Config.fromfile("out/run/config.py").test_dataloader.dataset.metainfo.classes
    assert list(stored) == names
    categories = json.loads(Path("out/found/coco/images.json").read_text())["categories"]
    assert [one["name"] for one in categories] == names
    assert len(Path("out/found/yolo/classes.txt").read_text().splitlines()) == 3
