import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mmunified.errors import UserError
from mmunified.host.built_ops import FOLDER_VARIABLE, library_path, usable_library
from mmunified.workflows.build_ops import build_ops
from mmunified.workflows.info import info


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return tmp_path


def pretend_built(cuda):
    library_path(cuda).parent.mkdir()
    library_path(cuda).touch()
    return library_path(cuda)


def test_a_build_for_another_torch_is_ignored(folder, monkeypatch):
    library = pretend_built(cuda=False)
    assert usable_library() == library
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    assert usable_library() is None


def test_a_gpu_needs_the_cuda_build(folder, monkeypatch):
    pretend_built(cuda=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert usable_library() is None
    assert pretend_built(cuda=True) == usable_library()


def test_a_finished_build_is_kept(folder):
    library = pretend_built(cuda=False)
    assert build_ops() == {"library": str(library), "cuda": False, "compiled": False}


def test_a_missing_compiler_is_named(folder, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match="no-such-compiler.*CXX"):
        build_ops()


def test_cuda_needs_a_cuda_torch(folder, monkeypatch):
    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UserError, match="no CUDA support"):
        build_ops(cuda=True)


def test_a_failed_build_leaves_only_its_log(folder, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("nms.cpp:1: error")

    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(torch.utils.cpp_extension, "load", fail)
    with pytest.raises(UserError, match="did not compile.*build.log"):
        build_ops()
    (log,) = library_path(cuda=False).parent.iterdir()
    assert log.read_text() == "nms.cpp:1: error"


def test_info_survives_json():
    found = json.loads(json.dumps(info()))
    assert found["versions"]["torch"] == torch.__version__
    assert (found["ops"]["source"] == "substitutes") == found["ops"]["file"].endswith(".py")


@pytest.mark.slow
def test_built_ops_run_and_agree_with_the_substitutes(tmp_path, monkeypatch):
    def run(*arguments):
        return subprocess.check_output([sys.executable, *arguments], text=True)

    monkeypatch.setenv(FOLDER_VARIABLE, os.environ.get(FOLDER_VARIABLE, str(tmp_path)))
    library = build_ops()["library"]

    report = "from mmunified.workflows.info import info; print(*info()['ops'].values(), sep='\\n')"
    assert run("-c", report).splitlines()[:2] == ["build-ops", library]
    comparisons = str(Path(__file__).with_name("test_mmcv_substitutes.py"))
    summary = run("-m", "pytest", comparisons, "-k", "matches_compiled", "-rs")
    assert " passed" in summary and "needs mmcv's compiled ops" not in summary
