"""CUDA against the CPU, whose values the other tests check."""

import copy
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mmdet
import pytest
import torch
from mmengine.optim import build_optim_wrapper

import mmunified
from commands import result
from implicit.stock import as_if_trained
from mmunified.deploy.fast import fastest
from mmunified.engine.replayed_steps import replay_training
from mmunified.ops.cuda_graphs import GRAPHS_VARIABLE, Replayed
from mmunified.ops.roi_pool import ROUNDINGS, roi_max_pool
from models import build, config, random_boxes, sample
from regions import LITE, picture, small

pytestmark = pytest.mark.gpu
CONFIGS = [
    "yolor/yolor-csp_coco",
    "yolor/yolor-tiny-labels_coco",
    "yolor/yolor-tiny-embedding_coco",
]
UNIT = "unit/unit-lite_coco"


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setenv(GRAPHS_VARIABLE, "1")


def batch(seed=0, side=128):
    generator = torch.Generator().manual_seed(seed)
    boxes = [random_boxes(generator, n, side, side) for n in (0, 3, 9)]
    samples = [sample(side, side, some, range(len(some))) for some in boxes]
    images = torch.randint(256, (3, 3, side, side), generator=generator, dtype=torch.uint8)
    return dict(inputs=list(images), data_samples=samples)


@pytest.mark.parametrize("name", [*CONFIGS, UNIT])
def test_losses(name):
    model = build(name)
    found = [
        m(**m.data_preprocessor(batch()), mode="loss") for m in (copy.deepcopy(model).cuda(), model)
    ]
    torch.testing.assert_close(*found, rtol=5e-3, atol=1e-5, check_device=False)


@pytest.mark.parametrize("wrapper_type", ["MixedPrecisionOptimWrapper", "AmpOptimWrapper"])
@pytest.mark.parametrize("name", [*CONFIGS, LITE, "unified/yolor-multipath-tiny_coco", UNIT])
def test_mixed_precision_fits_a_batch(name, wrapper_type):
    model = build(name).cuda()
    wrapper = build_optim_wrapper(
        model, config(name, optim_wrapper__type=wrapper_type).optim_wrapper
    )
    losses = [model.train_step(batch(), wrapper)["loss"].item() for _ in range(40)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_roi_pooling(rounding):
    generator = torch.Generator().manual_seed(0)
    rois = torch.nn.functional.pad(random_boxes(generator, 50, 96, 128), (1, 0))
    maps, found = torch.randn(1, 8, 24, 32, generator=generator), []
    for device in ("cuda", "cpu"):
        x = maps.to(device).requires_grad_()
        pooled = roi_max_pool(x, rois.to(device), 7, 0.25, rounding)
        found.append((pooled, *torch.autograd.grad(pooled.sum(), x)))
    torch.testing.assert_close(*found, check_device=False)


@torch.no_grad()
def test_multipath_with_every_refinement():
    model, pyramid = small(test_dtype="float32"), dict(short_sides=(96, 192), max_long_side=300)
    model.test_cfg.rcnn.update(flip=True, pyramid=pyramid, fractional_pooling=2, localisations=2)
    model.test_cfg.rcnn.box_voting = 0.5
    found = [
        model.to(device).predict(picture().to(device), [sample(96, 128)])[0].pred_instances.scores
        for device in ("cuda", "cpu")
    ]
    torch.testing.assert_close(found[0][:3].cpu(), found[1][:3], rtol=0, atol=0.01)


def test_pretraining_and_the_hook(shapes, tmp_path):
    run = ["--data", shapes, "--epochs", 2, "--device", "cuda"]
    encoder = result("train", "cpc-lite", *run, "--out", tmp_path / "encoder")
    image = shapes / "test/0001.jpg"
    found = [mmunified.load(encoder["checkpoint"], one)(image) for one in ("cuda", "cpu")]
    assert found[0]["embedding"] == pytest.approx(found[1]["embedding"], abs=0.02)
    short = ["--size", 96, "--cfg-options", "custom_hooks.0.max_iters=5"]
    result("train", "cpc-yolor-tiny", *run, "--out", tmp_path / "detector", *short)
    assert (tmp_path / "detector/encoder.pth").is_file()


def replayed_methods(model):
    return [x for part in model.modules() for x in vars(part).values() if isinstance(x, Replayed)]


@pytest.mark.parametrize("name", [CONFIGS[0], LITE, UNIT, "unified/yolor-multipath-tiny_coco"])
@torch.no_grad()
def test_replayed_graphs_follow_their_inputs(name, graphs, monkeypatch):
    model = as_if_trained(build(name)).cuda().eval()
    replayed = fastest(copy.deepcopy(model))
    monkeypatch.setenv(GRAPHS_VARIABLE, "0")
    eager = fastest(model)
    for seed, height in enumerate((96, 96, 96, 160, 96, 160, 160, 96)):
        image = (255 * picture(height, seed=seed)[0]).byte()
        found = []
        for one, setting in ((replayed, "1"), (eager, "0")):
            monkeypatch.setenv(GRAPHS_VARIABLE, setting)  # which also picks the pooling kernel
            found += one.test_step(dict(inputs=[image], data_samples=[sample(height, 128)]))
        assert len(found[0].pred_instances)
        torch.testing.assert_close(*(one.pred_instances.to_dict() for one in found))
    assert all(method.recordings for method in replayed_methods(replayed))
    assert replayed_methods(replayed) and not replayed_methods(eager)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0].sum(),
        lambda x: x + x.new_tensor([1, 2, 3]),
        lambda x: x + torch.arange(3).to(x.device, non_blocking=True),
        lambda x: x[[2, 1, 0]],
        lambda x: x.cpu().cuda(),
    ],
)
@torch.no_grad()
def test_what_uses_the_cpu_is_not_recorded(function):
    replayed = Replayed(function)
    for x in torch.randn(4, 3).cuda():
        torch.testing.assert_close(replayed(x), function(x))
    assert not replayed.recordings


def test_threads_and_copies_share_a_predictor(trained, shapes, graphs):
    predictor, images = mmunified.load(trained["checkpoint"]), sorted(shapes.glob("test/*.jpg"))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(predictor, images * 4))
    assert predictor.model.dense_outputs.recordings
    assert found == list(map(copy.deepcopy(predictor), images)) * 4


@pytest.mark.parametrize("name", [CONFIGS[1], "cpc/cpc-lite_cifar10"])
def test_replayed_training_accumulates_the_same_gradients(name, graphs):
    eager = build(name).cuda().train()
    replayed = copy.deepcopy(eager)
    method = replay_training(replayed)
    for model in (eager, replayed):
        for step in range(5):
            torch.manual_seed(step)
            data = batch(step, 32 if "cpc" in name else 128)
            losses = model(**model.data_preprocessor(data, True), mode="loss")
            model.parse_losses(losses)[0].backward()
    assert getattr(replayed, method).recordings
    for ours, theirs in zip(replayed.parameters(), eager.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 0.01 * theirs.grad.norm() + 1e-6
    torch.testing.assert_close(replayed.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


def test_predictions(trained, shapes):
    images = sorted((shapes / "test").glob("*.jpg"))
    found = [
        mmunified.load(trained["checkpoint"], device)(images, 0.001) for device in ("cuda", "cpu")
    ]
    best = [torch.tensor([entry["detections"][0]["box"] for entry in one]) for one in found]
    torch.testing.assert_close(*best, rtol=0, atol=0.1)


@pytest.mark.parametrize("name", ["yolor-tiny", "multipath-lite", "unit-lite"])
def test_mmdets_inference_benchmark(name, shapes, tmp_path):
    short = ["--epochs", 1, "--size", 96, "--scratch"]
    run = result("train", name, "--data", shapes, "--out", tmp_path, *short)
    tool = Path(mmdet.__file__).parent / ".mim/tools/analysis_tools/benchmark.py"
    command = [sys.executable, tool, run["config"], "--checkpoint", run["checkpoint"]]
    counts = ["--max-iter", "16", "--num-warmup", "4", "--log-interval", "8"]
    printed = subprocess.check_output([*command, "--task", "inference", *counts], text=True)
    assert float(re.search(r"Overall fps: ([\d.]+)", printed)[1]) > 0
