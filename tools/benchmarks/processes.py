"""Whole commands, timed from start to exit: start-up, `mim`, and time to a peer's accuracy."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mmdet
from benchmarks import ultralytics_peer
from benchmarks.comparing import ON_GPU, target
from benchmarks.materials import COMMAND, TRAINED_SIZE, Materials
from benchmarks.scoring import Truth

from mmunified import load

START_HEADER = ["Command", "Seconds (range)", "Target"]
ACCURACY_HEADER = [
    "Model",
    "Epochs",
    "Seconds",
    "Peak MB",
    "Validation AP",
    "Test AP",
    "Ratio",
    "Target",
]
_OUR_EPOCHS = (4, 6, 8, 11, 16, 24, 36, 54)
_RTMDET = Path(mmdet.__file__).parent / ".mim/configs/rtmdet/rtmdet_tiny_8xb32-300e_coco.py"

# A process starts with its parent's peak memory, so the parent must be a small one.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.monotonic()
subprocess.check_call(sys.argv[1:], stdout=sys.stderr)
print([time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024])
"""


class _Trained(NamedTuple):
    name: str
    epochs: int
    seconds: float
    megabytes: float
    validation: float
    test: float

    def row(self, ratio: str = "", wanted: str = "") -> list[str]:
        costs = (f"{value:,.0f}" for value in (self.seconds, self.megabytes))
        scores = (f"{value:.3f}" for value in (self.validation, self.test))
        return [self.name, str(self.epochs), *costs, *scores, ratio, wanted]


def _timed(given: Materials, args: list, **settings: Any) -> tuple[float, float]:
    """The seconds and peak megabytes of a command that must succeed."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, args)]
    with (given.out / "commands.log").open("a") as log:
        return json.loads(subprocess.check_output(command, stderr=log, **settings))


def _fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def commands(given: Materials) -> Iterator[list[str]]:
    scratch, image = given.out / "scratch", Truth(given.data, "test", 1).paths[0]
    program, csp = Path(sys.executable).with_name("mmunified"), given.weights("yolor-csp")
    predict = [program, "predict", given.weights("yolor-tiny"), image, "--out", scratch]
    mim = [sys.executable, "-m", "mim", "test", "mmdet", csp.with_name("config.py")]
    mim += ["--checkpoint", csp, "--work-dir", scratch, "--gpus", int(ON_GPU)]
    eager = ["--cfg-options", "default_hooks.fast_test=None", "model.test_dtype=float32"]
    cases = [
        ("`mmunified --help`", [program, "--help"], 0.3),
        ("`mmunified predict`, `yolor-tiny`, one image", predict, 6),
        ("`mmunified test`, `yolor-csp`", [program, "test", csp, "--data", given.data], None),
        ("`mim test mmdet`, the same", mim, None),
        ("The same in float32, unfolded", [*mim, *eager], None),
    ]
    path = {"env": {**os.environ, "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}}
    rounds = [
        [_fresh(scratch) and _timed(given, args, **path)[0] for _, args, _ in cases]
        for _ in range(3)
    ]
    for (name, _, limit), seconds in zip(cases, zip(*rounds, strict=True), strict=True):
        median = statistics.median(seconds)
        wanted = f"Under {limit}{', missed' * (median >= limit)}" if limit else ""
        yield [name, f"{median:.2f} ({min(seconds):.2f}–{max(seconds):.2f})", wanted]


def _train(given: Materials, name: str, model: object, epochs: int, *options: object) -> _Trained:
    out = _fresh(given.out / "scratch")
    run = ["--data", given.data, "--out", out, "--epochs", epochs, "--size", TRAINED_SIZE]
    cost = _timed(given, [*COMMAND, "train", model, *run, *options])
    predict, truths = load(out / "best.pth"), [Truth(given.data, s) for s in ("val", "test")]
    scores = (truth.average_precision(predict(truth.paths, 0.001)) for truth in truths)
    return _Trained(name, epochs, *cost, *scores)


def _train_ultralytics(given: Materials, epochs: int) -> _Trained:
    out, index = _fresh(given.out / "scratch"), given.yolo_layout(given.data)

    def run(program: str, *arguments: object) -> tuple[float, float]:
        return _timed(given, **ultralytics_peer.start(given, program, *arguments))

    cost, scores = run(ultralytics_peer.TRAIN, index, TRAINED_SIZE, epochs, out), []
    for truth in (Truth(given.data, split) for split in ("val", "test")):
        weights, found = out / "run/weights/best.pt", out / "found.json"
        run(ultralytics_peer.PREDICT, weights, TRAINED_SIZE, found, *truth.paths)
        scores.append(truth.average_precision(json.loads(found.read_text())))
    return _Trained("Ultralytics YOLO26n", epochs, *cost, *scores)


def time_to_accuracy(given: Materials) -> Iterator[list[str]]:
    """Each peer, and then our shortest run that reaches its validation AP."""
    peers = [_train(given, "mmdet's RTMDet-tiny", _RTMDET, 20, "--scratch", "--batch-size", 8)]
    if given.peer_python:
        peers.append(_train_ultralytics(given, 40))
    lengths, ours = iter(_OUR_EPOCHS), None
    for peer in sorted(peers, key=lambda peer: peer.validation):
        while (not ours or ours.validation < peer.validation) and (epochs := next(lengths, 0)):
            ours = _train(given, "`yolor-tiny`", "yolor-tiny", epochs)
        ratio = peer.seconds / ours.seconds * (ours.validation >= peer.validation)
        yield peer.row()
        yield ours.row(f"**{ratio:.1f}x**" if ratio else "Not reached", target(2, ratio))
