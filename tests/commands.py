"""Runs commands as users do."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

from mmunified.cli.main import run
from mmunified.cli.parser import build_parser


def mmunified(*words):
    """The exit status, standard output and standard error of a command, run in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run(build_parser().parse_args(map(str, words)))
    return status, out.getvalue(), err.getvalue()


def result(*words):
    status, out, err = mmunified(*words, "--json")
    assert status == 0, err
    return json.loads(out)


def refusal(*words):
    status, out, err = mmunified(*words)
    assert (status, out) == (2, "") and "Traceback" not in err
    return err


def mim(*words, data=None):
    """The output of a `mim` command that must succeed."""
    folder = Path(sys.executable).parent
    env = {**os.environ, "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    env["GLOO_SOCKET_IFNAME"] = "lo"
    env |= {"MMUNIFIED_DATA": str(data)} if data else {}
    command = [sys.executable, "-m", "mim", *map(str, words)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout
