"""Installs the wheel into an empty environment, as a user would."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mmunified.host.configs import config_root

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
NEWEST_PYTHON = "python3.15"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs one of the new environment's programs, outside the checkout, and returns its output."""
    folder = tmp_path_factory.mktemp("install")

    def run(program, *arguments):
        command = [folder / "env" / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=folder, text=True)

    # This builds the wheel from the sdist, and so tests both.
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
    python = shutil.which(NEWEST_PYTHON) or sys.executable
    # Outside the checkout, where its .python-version does not apply.
    subprocess.run([python, "-m", "venv", "env"], cwd=folder, check=True)
    run("pip", "install", *folder.glob("*.whl"))
    return run


def test_dependencies_agree(run):
    assert "No broken requirements" in run("pip", "check")


def test_torch_is_the_one_that_pip_picks_alone(run):
    options = ["--dry-run", "--ignore-installed", "--no-deps", "--quiet", "--report", "-"]
    (alone,) = json.loads(run("pip", "install", *options, "torch"))["install"]
    installed = {p["name"]: p["version"] for p in json.loads(run("pip", "list", "--format=json"))}
    assert installed["torch"] == alone["metadata"]["version"]


def test_every_config_file_ships(run):
    def files_under(root):
        found = (path for path in root.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(root) for path in found}

    code = "from mmunified.host.configs import config_root; print(config_root())"
    shipped = Path(run("python", "-c", code).strip())
    assert not shipped.is_relative_to(CHECKOUT)
    assert files_under(shipped) == files_under(config_root())


def test_mim_reads_a_config_that_inherits_from_ours(run, tmp_path):
    config = tmp_path / "mine.py"
    config.write_text("_base_ = 'mmunified::yolor/yolor-tiny_coco.py'\nwork_dir = 'mine'\n")
    saved = tmp_path / "printed.py"
    run("mim", "run", "mmdet", "print_config", config, "--save-path", saved)
    assert "work_dir = 'mine'" in saved.read_text()
    assert "'mmunified'" in saved.read_text()


def test_the_command_finds_the_substitutes(run):
    assert json.loads(run("mmunified", "info", "--json"))["ops"]["source"] == "substitutes"


def test_it_trains_and_mim_gives_the_same_score(run, shapes):
    short = ["--size", "96", "--epochs", "10", "--json"]
    run("mmunified", "train", "yolor-tiny", "--data", shapes, "--out", "run", *short)
    tested = json.loads(run("mmunified", "test", "run/best.pth", "--data", shapes, "--json"))
    score = tested["metrics"]["coco/bbox_mAP_50"]
    log = run("mim", "test", "mmdet", "run/config.py", "--checkpoint", "run/best.pth")
    assert score > 0.1
    assert float(re.findall(r"bbox_mAP_50: ([\d.]+)", log)[-1]) == pytest.approx(score, abs=1e-3)
