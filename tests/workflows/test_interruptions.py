"""Kills, full disks, and other runs in the same folder."""

import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.runner import Runner

from commands import mmunified, refusal, result
from families import small_run, train
from interrupting import die, fill_disk, interrupted, pause
from mmunified.data.synthetic import write_shapes
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.safe_config import config_text


@pytest.fixture(scope="module")
def recipe(root, tmp_path_factory):
    path, cfg = tmp_path_factory.mktemp("recipe") / "small.py", small_run("multipath", root)
    cfg.default_hooks.checkpoint.seconds = 0
    cfg.train_cfg.max_epochs = 2
    path.write_text(config_text(cfg))
    return path


@pytest.fixture(scope="module")
def command(recipe, root):
    return ["train", recipe, "--data", root / "coco", "--out"]


@pytest.fixture(scope="module")
def whole(command, tmp_path_factory):
    return Path(result(*command, tmp_path_factory.mktemp("whole"))["checkpoint"]).parent


def assert_resumes_to(whole, command, out):
    result(*command, out, "--resume")
    for name in ("best.pth", "last.pth"):
        found, wanted = (read_checkpoint(folder / name)["state_dict"] for folder in (out, whole))
        torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    assert not list(out.glob("*.partial"))


@pytest.mark.parametrize(
    "name, number, kept_step",
    [("config.py", 1, None), ("last.pth", 1, None), ("best.pth", 1, 2), ("last.pth", 3, 2)],
    ids=["in config.py", "in the first save", "in best.pth", "between best.pth and last.pth"],
)
def test_a_run_killed_while_writing_resumes(name, number, kept_step, whole, command, tmp_path):
    with interrupted([*command, tmp_path], name, number, die) as status:
        assert status == -signal.SIGKILL
    steps = {path.name: read_checkpoint(path)["meta"]["iter"] for path in tmp_path.glob("*.pth")}
    assert (steps.get("last.pth"), steps.get("best.pth")) == (kept_step, 3 if number == 3 else None)
    assert_resumes_to(whole, command, tmp_path)


@pytest.mark.parametrize("name, room", [("config.py", 0), ("last.pth", 100_000)])
def test_a_full_disk_costs_no_checkpoint(name, room, whole, command, tmp_path):
    with interrupted([*command, tmp_path], name, 1, partial(fill_disk, room)) as answer:
        status, _, log = answer
    assert status == 2 and "Traceback" not in log and log.count("Cannot write") == 1
    assert log.endswith("File too large. Free some space\n")
    assert not list(tmp_path.glob("*.partial"))
    if room:
        assert read_checkpoint(tmp_path / "last.pth")["meta"]["iter"] == 1
        assert_resumes_to(whole, command, tmp_path)


def test_a_second_run_in_the_folder_is_refused(recipe, command, tmp_path):
    with interrupted([*command, tmp_path], "last.pth", 2, pause) as answer:
        assert answer == "paused"
        before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
        assert "Another run is using" in refusal(*command, tmp_path, "--resume")
        with pytest.raises(UserError, match="Another run is using"):
            train(Config.fromfile(recipe), tmp_path)
        assert all(path.read_bytes() == content for path, content in before.items())


def test_a_better_best_pth_than_last_pth_knows_of_is_kept(recipe, whole, tmp_path):
    best = read_checkpoint(whole / "best.pth")
    best["meta"]["mmunified_best"] = {"best_score": 2.0, "best_epoch": 7}
    torch.save(best, tmp_path / "best.pth")
    (tmp_path / "last.pth").write_bytes((whole / "last.pth").read_bytes())
    runner = train(Config.fromfile(recipe), tmp_path, resume=True, train_cfg__max_epochs=3)
    assert runner.message_hub.get_info("best_epoch") == 7
    assert read_checkpoint(tmp_path / "best.pth")["meta"]["iter"] == best["meta"]["iter"]


def test_the_stock_runner_overwrites_no_config_and_no_result(recipe, tmp_path):
    def as_mim_does(path, **options):
        cfg = Config.fromfile(path, format_python_code=False)
        cfg.merge_from_dict({"work_dir": str(tmp_path), "train_cfg.max_epochs": 1, **options})
        Runner.from_cfg(cfg).train()
        return {file.name: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()}

    first = as_mim_does(recipe)
    second = as_mim_does(recipe, **{"randomness.seed": 5})
    (aside,) = tmp_path.glob("before_*")
    for name in ("small.py", "best.pth", "last.pth", "curves.png"):
        assert (aside / name).read_bytes() == first[name] != second[name]

    # Going on from another folder's run is a new run here. Its config is the user's own file.
    (tmp_path / "small.py").write_text(mine := f"# mine\n_base_ = {str(recipe)!r}")
    options = {"resume": True, "load_from": str(aside / "last.pth"), "train_cfg.max_epochs": 2}
    assert as_mim_does(tmp_path / "small.py", **options)["small.py"] == mine.encode()
    assert second["last.pth"] in [path.read_bytes() for path in tmp_path.glob("before_*/last.pth")]


def test_with_nothing_to_resume_mim_starts_from_the_configs_weights(recipe, whole, tmp_path):
    path, weights = tmp_path / "tuned.py", whole / "best.pth"
    path.write_text(f"_base_ = {str(recipe)!r}\nload_from = {str(weights)!r}")
    cfg = Config.fromfile(path, format_python_code=False)
    cfg.update(work_dir=str(tmp_path / "run"), resume=True, load_from=None)  # as --resume does
    cfg.merge_from_dict({"train_cfg.max_epochs": 1, "optim_wrapper.optimizer.lr": 0})
    found = Runner.from_cfg(cfg).train().backbone.conv1.weight
    assert torch.equal(found.cpu(), read_checkpoint(weights)["state_dict"]["backbone.conv1.weight"])


def test_a_refused_resume_leaves_the_runs_config(whole, command, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    write_shapes(tmp_path / "other", {"train": 4, "val": 1}, size=64, seed=1)
    assert "its own data" in refusal(*command, run, "--resume", "--data", tmp_path / "other")
    assert (run / "config.py").read_bytes() == (whole / "config.py").read_bytes()


def test_resuming_a_finished_run_changes_no_result_and_no_own_config(whole, command, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    mine = "# mine\n" + (run / "config.py").read_text().partition("\n")[2]
    (run / "config.py").write_text(mine)
    status, _, log = mmunified(*command, run, "--resume")
    assert status == 0 and "resumed key" not in log
    assert (run / "config.py").read_text() == mine
    assert (run / "best.pth").read_bytes() == (whole / "best.pth").read_bytes()
    found, wanted = (read_checkpoint(folder / "last.pth")["state_dict"] for folder in (run, whole))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
