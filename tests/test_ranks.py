"""Every family under PyTorch's own DDP, in one launch of two ranks over loopback.

The second rank's images have no objects, and three validation images do not split evenly.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from commands import result
from families import FAMILIES
from mmunified.data.synthetic import write_shapes
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.runner import quiet_runner
from mmunified.host.safe_config import config_text
from on_two_ranks import gathered_loss, short_run
from ranks import free_port

ODD = ["--batch-size", 1, "--cfg-options", "test_dataloader.dataset.indices=15"]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_shapes(folder / "data", {"train": 8, "val": 3}, size=64)
    return folder


@pytest.fixture(scope="module")
def ranks(root, shapes, trained, out):
    cfg = short_run("multipath", root, out / "data")
    cfg.val_evaluator = cfg.test_evaluator
    (out / "small.py").write_text(config_text(cfg))
    train = ["train", out / "small.py", "--data", out / "data", "--out", out / "run"]
    commands = {
        "train": train,
        "resume": [*train, "--resume"],
        "minutes": [*train[:-1], out / "hurried", "--minutes", 0.01],
        "test": ["test", trained["checkpoint"], "--data", shapes, "--out", out / "reports", *ODD],
        "list": ["list"],
    }
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    script = Path(__file__).with_name("on_two_ranks.py")
    words = [*launch, script, root, out / "data", out, json.dumps(commands, default=str)]
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, words)]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=out, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return [read_checkpoint(out / f"{rank}.pth") for rank in range(2)]


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_train_one_model_and_score_it_as_one_process_does(family, ranks, root, out):
    first, second = (found[family] for found in ranks)
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    cfg = short_run(family, root, out / "data")
    cfg.update(work_dir=str(out / "alone"), load_from=str(out / family / "best.pth"))
    cfg.default_hooks.update(checkpoint=None)
    cfg.default_hooks.pop("ema", None)
    with quiet_runner(cfg) as runner:
        alone = {key: value for key, value in runner.val().items() if "loss" not in key}
    assert max(alone.values()) > 0
    assert {key: first["metrics"][key] for key in alone} == pytest.approx(alone, rel=1e-4)


def test_gathered_negatives_give_one_process_loss_and_gradient(ranks):
    losses, gradients = zip(*(found["gathered"] for found in ranks), strict=True)
    loss, gradient = gathered_loss(slice(None))
    torch.testing.assert_close(sum(losses) / 2, loss)
    torch.testing.assert_close(torch.cat(gradients) / 2, gradient)  # DDP averages over ranks.


def test_one_ranks_bad_loss_stops_both_and_names_its_images(ranks, out):
    (message, sound), (same, spoilt) = (found["diverged"] for found in ranks)
    assert message == same and "not finite at step 1" in message
    assert [path in message for path in sound + spoilt] == [False, False, True, True]
    assert not list((out / "diverged").glob("*.pth"))


def test_our_train_command_makes_one_run(ranks, out):
    for name in ("train", "resume"):
        (status, text, log), second = (found[name] for found in ranks)
        assert (status, second) == (0, (0, "", "")), log
        assert json.loads(text)["validation"]["images"] == 3
    assert read_checkpoint(out / "run/last.pth")["meta"]["iter"] == 4  # of 8 in one process
    assert not list((out / "run").glob("before_*"))
    assert "launcher" not in (out / "run/config.py").read_text()
    assert all("raise --minutes" in found["minutes"][2] for found in ranks)
    assert all("without torchrun" in found["list"][2] for found in ranks)


def test_our_test_command_gives_one_process_metrics(ranks, trained, shapes, out):
    status, text, log = ranks[0]["test"]
    assert (status, ranks[1]["test"][:2]) == (0, (0, "")), log
    assert len(list((out / "reports").iterdir())) == 1
    alone = result("test", trained["checkpoint"], "--data", shapes, "--out", out, *ODD)
    assert alone["images"] == 15 and alone["metrics"]["coco/bbox_mAP"] > 0.1
    assert {**json.loads(text), "report": alone["report"]} == alone
