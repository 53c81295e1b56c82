import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from families import small_run, train


@pytest.mark.slow
@pytest.mark.parametrize("family", ["multipath", "unit"])
def test_memory_is_flat_over_2000_steps_of_many_sizes(family, root, tmp_path):
    command = [sys.executable, Path(__file__).with_name("memory_run.py"), family, root, tmp_path]
    # glibc's thread cache fragments the heap, which would look like a leak: see docs/runs.md.
    unfragmented = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    printed = subprocess.check_output(command, text=True, env=unfragmented)
    megabytes, shapes = np.loadtxt(printed.splitlines()).T
    assert shapes[-1] > 1000 and len(megabytes) == 21
    assert max(megabytes[10:]) < 1.03 * max(megabytes[:10])


def test_the_logs_history_is_bounded(root, tmp_path):
    runner = train(small_run("fast-rcnn", root), tmp_path, train_cfg__max_iters=2)
    history = runner.message_hub.get_scalar("train/loss")
    for _ in range(2000):
        history.update(1.0)
    assert len(history.data[0]) == 1000
