"""Runs mmdet's tools on two CPU ranks, over loopback."""

import socket

from commands import mim


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def mim_on_two_ranks(tool, config, *words, data=None):
    """Rank 0's output of `mim train` or `mim test`. Give --cfg-options last."""
    launch = ["--launcher", "pytorch", "--gpus", 2, "--port", free_port()]
    return mim(tool, "mmdet", config, *launch, *words, data=data)
