"""The form in which models predict, against the models as they are built."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mmunified
from commands import result
from implicit import stock
from mmunified.deploy.fast import fastest
from mmunified.deploy.packing import pack_when_used
from mmunified.host.precision import MixedPrecisionModel, autocast, fastest_dtype
from mmunified.host.runner import quiet_runner
from mmunified.ops import winograd
from mmunified.workflows.zoo import load_config
from models import build, sample
from regions import picture, small

CPU = torch.device("cpu")


class Layers(MixedPrecisionModel):
    def __init__(self):
        super().__init__()
        self.maps = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 2, 1), nn.Identity(), nn.SiLU()),
            *(nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4, bias=False), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3, padding="same"), nn.Conv2d(8, 8, 1), nn.Mish(), nn.ReLU()),
        )
        self.apart = nn.ModuleList([nn.Linear(8, 8), nn.ReLU()])  # which is no sequence
        self.exact = nn.Sequential(nn.Linear(8, 4), nn.ReLU())

    def forward(self, x):
        x = self.apart[0](self.maps(x).movedim(1, -1))
        with torch.autocast("cpu", enabled=False):
            return self.exact(x.float()), self.apart[1](-x).float()


@pytest.fixture(params=["AVX2", "AVX512"])
def capability(request, monkeypatch):
    """Either form of the layers runs on any x86 CPU."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs an x86 CPU")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)
    return request.param


@pytest.mark.legacy
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("bfloat16", 5e-3)])
@torch.no_grad()
def test_packed_layers_compute_the_same_at_any_size(capability, dtype, tolerance):
    torch.manual_seed(0)
    model = Layers().to(memory_format=torch.channels_last)
    model.test_dtype, reference = dtype, copy.deepcopy(model)
    pack_when_used(model)
    for shape in ((1, 3, 16, 16), (3, 3, 41, 23), (0, 3, 8, 8)):
        x = torch.randn(shape)
        with autocast(*model.test_setting()):
            found = model(x)
        assert_close(found, reference(x), atol=tolerance, rtol=0)
    assert model.maps[0].weight.dtype == getattr(torch, dtype)
    assert model.exact[0].weight.dtype == torch.float32


class Wide(MixedPrecisionModel):
    test_dtype = "float32"

    def __init__(self):
        super().__init__()
        self.maps = nn.Sequential(
            *(nn.Conv2d(128, 128, 3, padding=1), nn.SiLU()),
            *(nn.Conv2d(128, 128, 3, padding=1, bias=False), nn.ReLU()),
            nn.Conv2d(128, 128, 3, padding=1),
            nn.Conv2d(128, 128, 3, padding=2, dilation=2),
            nn.Conv2d(128, 128, 3, padding=1, groups=2),
            nn.Conv2d(128, 128, 3),
            nn.Conv2d(128, 128, 3, 2, 1),
        ).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.maps(x)


@pytest.mark.legacy
@torch.no_grad()
def test_wide_layers_take_winograd_only_where_it_applies(capability, monkeypatch):
    torch.manual_seed(0)
    model, spy = Wide(), Mock(wraps=winograd.convolve)
    reference = copy.deepcopy(model)
    monkeypatch.setattr(winograd, "convolve", spy)
    pack_when_used(model)
    for shape, layers in (((1, 128, 37, 42), 3), ((2, 128, 9, 6), 0), ((2, 128, 42, 37), 3)):
        x = torch.randn(shape)
        spy.reset_mock()
        assert_close(model(x), reference(x), atol=2e-6, rtol=0)
        assert spy.call_count == layers * (capability == "AVX2")
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX2", reason="is about AVX2")
@torch.no_grad()
def test_a_new_shape_does_not_leave_weights_to_be_converted_at_each_call(capfd):
    model = Wide()
    model.maps = nn.Sequential(nn.Conv2d(512, 512, 1), nn.Conv2d(512, 512, 3, 2, 1))
    pack_when_used(model.to(memory_format=torch.channels_last))
    for size in ((20, 20), (12, 20), (20, 14), (40, 40), (40, 28)):
        x = torch.randn(1, 512, *size).contiguous(memory_format=torch.channels_last)
        model(x)
        with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
            model(x)
    primitives = re.findall(r"exec,cpu,(\w+)", capfd.readouterr().out)
    assert primitives == ["convolution"] * 10


FAMILIES = {
    "yolor": lambda: build("yolor/yolor-tiny_coco"),
    "multipath": small,
    "unit": lambda: build("unit/unit-lite_coco", test_dtype="float32"),
}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_each_family_scores_as_it_is_built(family):
    model = stock.as_if_trained(FAMILIES[family]()).eval()
    wanted, found = (
        one.test_step({"inputs": [(255 * picture()[0]).byte()], "data_samples": [sample(96, 128)]})
        for one in (copy.deepcopy(model), fastest(model))
    )
    assert_close(found[0].pred_instances.scores[:5], wanted[0].pred_instances.scores[:5])
    assert not any(isinstance(part, nn.BatchNorm2d) for part in model.modules())


def test_yolor_keeps_its_boxes_and_its_ap_in_bfloat16(trained, shapes):
    checkpoint, image = trained["checkpoint"], shapes / "test/0001.jpg"
    boxes, scores = [], []
    for dtype in ("float32", "bfloat16"):
        predict = mmunified.load(checkpoint, "cpu", {"model.test_dtype": dtype})
        boxes.append(predict(image, 0.001)["detections"][0]["box"])
        options = ["--data", shapes, "--cfg-options", f"model.test_dtype={dtype}"]
        scores.append(result("test", checkpoint, *options)["metrics"]["coco/bbox_mAP"])
    assert boxes[0] != boxes[1] == pytest.approx(boxes[0], abs=0.3)
    assert scores[1] == pytest.approx(scores[0], abs=0.02)


def test_threads_and_copies_share_a_predictor_from_its_first_call(trained, shapes):
    image, options = shapes / "test/0001.jpg", {"model.test_dtype": "auto"}
    wanted = mmunified.load(trained["checkpoint"], "cpu", options)(image)
    predict = mmunified.load(trained["checkpoint"], "cpu", options)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(predict, [image] * 4)) == [wanted] * 4
    assert copy.deepcopy(predict)(image) == pickle.loads(pickle.dumps(predict))(image) == wanted


def test_the_published_yolors_predict_in_the_fastest_type():
    assert build("yolor/yolor-csp_coco", variant="tiny").test_setting()[1] == fastest_dtype(CPU)


def test_a_threshold_changes_no_detection_above_it(trained, shapes):
    predict, image = mmunified.load(trained["checkpoint"]), shapes / "test/0002.jpg"
    every = predict(image, 0.001)["detections"]
    assert predict(image, every[3]["score"])["detections"] == every[:4]


def test_the_test_loop_runs_a_folded_copy_and_leaves_the_model_whole(trained, tmp_path):
    def run(**hooks):
        cfg, seen = load_config(trained["config"]), set()
        cfg.update(work_dir=str(tmp_path), load_from=trained["checkpoint"])
        cfg.default_hooks.update(hooks)
        with quiet_runner(cfg) as runner:
            model = runner.model
            norm = model.backbone.stem[0].bn
            norm.register_forward_hook(lambda _, inputs, output: seen.add(len(output)))
            score = runner.test()["coco/bbox_mAP"]
        assert runner.model is model
        return score, max(seen) > 1, model.state_dict()  # Folding tries one image.

    fast, plain = run(), run(fast_test=None)
    assert fast[0] == pytest.approx(plain[0], abs=1e-3) and fast[0] > 0.2
    assert (fast[1], plain[1]) == (False, True)
    assert_close(fast[2], plain[2], atol=0, rtol=0)
