import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from families import small_run, train
from mmunified.host.precision import fastest_dtype


@pytest.mark.slow
@pytest.mark.parametrize("family", ["multipath", "unit"])
def test_memory_is_flat_over_2000_steps_of_many_sizes(family, root, tmp_path, monkeypatch):
    command = [sys.executable, Path(__file__).with_name("memory_run.py"), family, root, tmp_path]
    if family == "unit" and fastest_dtype(torch.device("cpu")) == torch.float32:
        # Here glibc's thread cache fragments the heap past the bound: see docs/runs.md.
        monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    megabytes, shapes = np.loadtxt(subprocess.check_output(command, text=True).splitlines()).T
    assert shapes[-1] > 1000 and len(megabytes) == 21
    assert max(megabytes[10:]) < 1.03 * max(megabytes[:10])


def test_the_logs_history_is_bounded(root, tmp_path):
    runner = train(small_run("fast-rcnn", root), tmp_path, train_cfg__max_iters=2)
    history = runner.message_hub.get_scalar("train/loss")
    for _ in range(2000):
        history.update(1.0)
    assert len(history.data[0]) == 1000
