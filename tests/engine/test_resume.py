"""A resumed run ends bit for bit as the unbroken one."""

import math
import shutil
from functools import cache

import pytest
import torch

from commands import mim
from families import FAMILIES, STEPS, At, small_run, train
from mmunified.data import FolderDataset
from mmunified.engine import BestAndLastCheckpointHook, FastCocoMetric
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.precision import GradScaler
from mmunified.host.safe_config import config_text
from mmunified.workflows.report.scores import BestValidation

WORKERS = dict(train_dataloader__num_workers=2, train_dataloader__persistent_workers=True)


def cut_before(step, folder):
    """Makes last.pth due at ``step``, and keeps the folder as a kill would then leave it."""

    def act(runner, batch):
        if runner.iter == step - 1:
            (hook,) = (one for one in runner.hooks if isinstance(one, BestAndLastCheckpointHook))
            hook._due_at = 0
        if runner.iter == step:
            shutil.copytree(runner.work_dir, folder)

    return At(act)


def assert_same_end(first, second):
    for name in ("last.pth", "best.pth"):
        one, other = (read_checkpoint(folder / name) for folder in (first, second))
        for part in ("state_dict", "ema_state_dict"):
            torch.testing.assert_close(one.get(part), other.get(part), atol=0, rtol=0)
        assert one["meta"]["mmunified_curves"] == other["meta"]["mmunified_curves"]
    one, other = (read_checkpoint(folder / "last.pth")["optimizer"] for folder in (first, second))
    torch.testing.assert_close(one.pop("state"), other.pop("state"), atol=0, rtol=0)
    assert repr(one) == repr(other)


@pytest.fixture(scope="module")
def unbroken(root, tmp_path_factory):
    @cache
    def run(family):
        folder, cfg = tmp_path_factory.mktemp(family), small_run(family, root)
        cfg.default_hooks.checkpoint.seconds = 1e6
        # Step 4 is within the second epoch.
        train(cfg, folder / "whole", cut_before(4, folder / "cut"))
        assert read_checkpoint(folder / "cut/last.pth")["meta"]["iter"] == 4
        return cfg, folder

    return run


@pytest.mark.parametrize(
    "family, options",
    [
        *((family, {}) for family in FAMILIES),
        *((family, WORKERS) for family in ("fast-rcnn", "unit-tasks")),
        pytest.param("yolor-accumulating", WORKERS, marks=pytest.mark.legacy),
    ],
)
def test_a_resumed_run_ends_as_the_unbroken_one(family, options, unbroken, tmp_path):
    cfg, folder = unbroken(family)
    moved, steps = shutil.copytree(folder / "cut", tmp_path / "moved"), []
    watch = At(lambda runner, batch: steps.append(runner.iter))
    # As under `mim train --resume`, which draws a new seed before it reads the checkpoint.
    train(cfg, moved, watch, resume=True, randomness__seed=None, **options)
    assert steps == list(range(4, STEPS))
    assert_same_end(folder / "whole", moved)


def test_mim_resumes_to_the_same_end(unbroken, tmp_path):
    cfg, folder = unbroken("yolor-accumulating")
    (tmp_path / "small.py").write_text(config_text(cfg))
    moved = shutil.copytree(folder / "cut", tmp_path / "moved")
    log = mim("train", "mmdet", tmp_path / "small.py", "--work-dir", moved, "--resume")
    assert "resumed epoch: 1, iter: 4" in log
    assert_same_end(folder / "whole", moved)


def test_no_checkpoint_is_taken_between_summed_gradients(root, tmp_path):
    saved = set()

    def note(runner, batch):
        if (tmp_path / "last.pth").exists():
            saved.add(read_checkpoint(tmp_path / "last.pth")["meta"]["iter"])

    options = dict(optim_wrapper__accumulative_counts=4, default_hooks__checkpoint__seconds=0)
    train(small_run("cpc", root), tmp_path, At(note), **options)
    assert saved == {4, 8}


@pytest.mark.skipif(torch.__version__ < "2.3", reason="needs loss scaling on a CPU")
def test_the_loss_scaler_is_restored(root, tmp_path, monkeypatch):
    def growing(enabled):
        return GradScaler("cpu", init_scale=1, growth_interval=3)

    monkeypatch.setattr("mmunified.host.precision.GradScaler", growing)
    cfg = small_run("fast-rcnn", root)
    train(cfg, tmp_path / "whole", cut_before(4, tmp_path / "cut"))
    assert train(cfg, tmp_path / "cut", resume=True).optim_wrapper.loss_scaler.get_scale() == 8
    assert_same_end(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("family", ["fast-rcnn", "unit-tasks"])
def test_resuming_late_loads_no_earlier_batch(family, unbroken, tmp_path, monkeypatch):
    cfg, folder = unbroken(family)
    checkpoint = read_checkpoint(folder / "cut/last.pth")
    checkpoint["meta"]["iter"] = 50_000
    torch.save(checkpoint, tmp_path / "last.pth")
    loaded, load = [], FolderDataset.__getitem__
    monkeypatch.setattr(FolderDataset, "__getitem__", lambda *a: loaded.append(a) or load(*a))
    length = dict(train_cfg__max_iters=50_003, train_cfg__val_begin=10**6)
    assert train(cfg, tmp_path, resume=True, **length).iter == 50_003 and len(loaded) <= 6


def test_each_epoch_has_every_image_and_its_own_augmentation(root, tmp_path):
    seen = []

    def note(runner, batch):
        paths = [sample.img_path for sample in batch["data_samples"]]
        seen.extend(zip(paths, (image.sum().item() for image in batch["inputs"]), strict=True))

    train(small_run("yolor", root), tmp_path, At(note), train_cfg__val_begin=9, **WORKERS)
    orders = [tuple(path for path, _ in seen[start : start + 6]) for start in (0, 6, 12)]
    assert [len(set(order)) for order in orders] == [6] * 3 and len(set(orders)) == 3
    assert len({pixels for _, pixels in seen}) == 18


def test_resuming_with_another_batch_size_keeps_the_place_in_the_run(root, tmp_path):
    cfg, seen = small_run("multipath", root), []
    cfg.param_scheduler = [dict(type="CosineAnnealingLR", end=3, convert_to_iter_based=True)]

    def note(runner, batch):
        rate = runner.optim_wrapper.get_lr()["lr"][0] / cfg.optim_wrapper.optimizer.lr
        seen.extend((sample.img_path, rate) for sample in batch["data_samples"])

    train(cfg, tmp_path / "whole", At(note), cut_before(4, tmp_path / "cut"))
    runner = train(cfg, tmp_path / "cut", At(note), resume=True, train_dataloader__batch_size=1)
    paths, rates = zip(*seen, strict=True)
    assert paths[18:] == paths[8:18] and runner.iter == runner.max_iters == 18
    wanted = [(1 + math.cos(math.pi * step / 18)) / 2 for step in range(8, 18)]
    assert rates[18:] == pytest.approx(wanted)


def test_workers_change_no_batch_of_a_step_loop_that_groups_by_shape(root, tmp_path, monkeypatch):
    def two_shapes(dataset, index, own=FolderDataset.get_data_info):
        return own(dataset, index) | {"width": 64 - index % 2}

    def batches(folder, **options):
        seen = []
        note = At(lambda _, batch: seen.append([one.img_path for one in batch["data_samples"]]))
        train(cfg, tmp_path / folder, note, train_cfg__val_begin=99, **options)
        return seen

    monkeypatch.setattr(FolderDataset, "get_data_info", two_shapes)
    cfg = small_run("fast-rcnn", root)
    cfg.train_dataloader.update(batch_size=5, batch_sampler=dict(type="AspectRatioBatchSampler"))
    cfg.train_cfg.max_iters = 2
    assert batches("alone") == batches("workers", **WORKERS)


def test_best_pth_and_its_report_are_of_the_best_validation(root, tmp_path, monkeypatch):
    # The first is what mmdet's CocoMetric gives for a model that detects nothing yet.
    results = iter([{}, dict(bbox_mAP=1.0, bbox_mAP_50=1.0), dict(bbox_mAP=0.5, bbox_mAP_50=1.0)])
    monkeypatch.setattr(FastCocoMetric, "compute_metrics", lambda *_: next(results))
    train(small_run("fast-rcnn", root), tmp_path, best := BestValidation())
    assert read_checkpoint(tmp_path / "best.pth")["meta"]["iter"] == 6
    report = best.report(tmp_path / "report.html", tmp_path / "best.pth", root)
    assert report["metrics"]["coco/bbox_mAP"] == 1
