import json
import subprocess
import sys
from pathlib import Path

import pytest

from commands import mmunified, result
from mmunified.cli.parser import build_parser


def launch(*words):
    command = [sys.executable, "-X", "importtime", "-m", "_mmunified_cli", *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    done = launch("train", "--help")
    assert "--minutes" in done.stdout
    assert "torch" not in done.stderr and "mmengine" not in done.stderr


def test_json_is_all_of_standard_output():
    done = launch("info", "--json")
    assert "torch" in json.loads(done.stdout)["versions"]
    assert all(line.startswith("import time:") for line in done.stderr.splitlines())


def test_list_names_configs_that_exist():
    models = result("list")["models"]
    assert {"yolor-tiny", "yolor-csp", "yolor-p6"} <= {model["name"] for model in models}
    assert all(Path(model["config"]).is_file() for model in models)


def test_results_read_as_text(trained, shapes, tmp_path):
    assert (
        "16 images of split test: AP 0."
        in mmunified("test", trained["checkpoint"], "--data", shapes)[1]
    )
    assert "96 images" in mmunified("check", shapes, "--out", tmp_path)[1]


@pytest.mark.parametrize(
    "flag, value", [("--epochs", "0"), ("--minutes", "nan"), ("--device", "tpu")]
)
def test_values_out_of_range_are_refused(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args(["train", "m", "--data", "d", "--out", "o", flag, value])
    assert f"{flag}: must be" in capsys.readouterr().err
