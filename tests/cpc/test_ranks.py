import subprocess
import sys
from pathlib import Path

import pytest
import torch

from commands import result
from cpc.on_two_ranks import gathered_loss
from mmunified.host.checkpoints import read_checkpoint
from ranks import free_port


@pytest.fixture(scope="module")
def ranks(stripes, shapes, tmp_path_factory):
    out, script = tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("on_two_ranks.py")
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, script, stripes, shapes, out]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return out, [read_checkpoint(out / f"{rank}.pth") for rank in range(2)]


def test_gathered_negatives_give_one_process_loss_and_gradient(ranks):
    losses, gradients = zip(*(found["gathered"] for found in ranks[1]), strict=True)
    loss, gradient = gathered_loss(slice(None))
    torch.testing.assert_close(sum(losses) / 2, loss)
    torch.testing.assert_close(torch.cat(gradients) / 2, gradient)  # DDP averages over ranks.


def test_two_ranks_train_one_model_and_score_it_as_one_process_does(ranks, stripes):
    out, (first, second) = ranks
    torch.testing.assert_close(first["alone"]["state"], second["alone"]["state"], atol=0, rtol=0)
    alone = result("test", out / "alone/best.pth", "--data", stripes, "--split", "val")
    assert first["alone"]["metrics"] == pytest.approx(alone["metrics"], abs=1e-5)


def test_the_hook_leaves_every_rank_the_saved_encoder(ranks):
    out, found = ranks
    encoder = read_checkpoint(out / "hook/encoder.pth")["state_dict"]
    keys = [key for key in encoder if key.startswith("backbone.") and key.endswith("weight")]
    assert keys and all(
        torch.equal(one["hook"]["state"][k], encoder[k]) for one in found for k in keys
    )
