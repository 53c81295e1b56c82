"""Whole commands, timed from start to exit: start-up, `mim`, and time to a peer's accuracy."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mmdet
from benchmarks import ultralytics_peer
from benchmarks.comparing import ON_GPU
from benchmarks.materials import COMMAND, TRAINED_SIZE, Materials
from benchmarks.scoring import Truth

from mmunified import load

START_HEADER = ["Command", "Seconds (range)", "Target"]
ACCURACY_HEADER = ["Model", "Epochs", "Seconds", "Peak MB", "Validation AP", "Test AP", "Ratio"]
_OUR_EPOCHS = (4, 6, 8, 11, 16, 24, 36, 54)
_RTMDET = Path(mmdet.__file__).parent / ".mim/configs/rtmdet/rtmdet_tiny_8xb32-300e_coco.py"


class _Trained(NamedTuple):
    name: str
    epochs: int
    seconds: float
    megabytes: float
    validation: float
    test: float

    def row(self, ratio: str = "") -> list[str]:
        costs = (f"{value:,.0f}" for value in (self.seconds, self.megabytes))
        scores = (f"{value:.3f}" for value in (self.validation, self.test))
        return [self.name, str(self.epochs), *costs, *scores, ratio]


def _timed(given: Materials, args: list, **settings: Any) -> tuple[float, float]:
    """The seconds and peak megabytes of a command that must succeed."""
    with (given.out / "commands.log").open("a") as log:
        start = time.monotonic()
        process = subprocess.Popen([*map(str, args)], stdout=log, stderr=log, **settings)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise RuntimeError(f"{args} failed: see {log.name}")
    return time.monotonic() - start, usage.ru_maxrss / 2**10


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
    for (name, _, target), seconds in zip(cases, zip(*rounds, strict=True), strict=True):
        median = statistics.median(seconds)
        wanted = f"Under {target}{', missed' * (median >= target)}" if target else ""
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
        reached = ours.validation >= peer.validation
        yield peer.row()
        yield ours.row(f"**{peer.seconds / ours.seconds:.1f}x**" if reached else "Not reached")
