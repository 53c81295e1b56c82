"""What a fresh interpreter gets from the installation, without importing mmunified."""

import subprocess
import sys

import torch
from mmengine import Config

from mmunified.host import configs


def printed_by(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_starting_python_imports_nothing_heavy():
    modules = set(printed_by("import sys; print(*sys.modules)"))
    assert "_mmunified_startup" in modules
    assert not modules & {"mmunified", "mmengine", "numpy", "torch"}


def test_configs_inherit_from_ours_with_no_scope(tmp_path, monkeypatch):
    (tmp_path / "base.py").write_text("model = dict(type='RetinaNet', depth=1)")
    monkeypatch.setattr(configs, "config_root", lambda: tmp_path)
    cfg = Config.fromstring("_base_ = 'mmunified::base.py'\nmodel = dict(depth=2)", ".py")
    assert cfg.model == {"type": "RetinaNet", "depth": 2}


def test_inheritance_needs_no_import_of_ours():
    path, imported = printed_by(
        "import sys, mmengine\n"
        "print(mmengine.Config._get_cfg_path('mmunified::yolor/a.py', '')[0])\n"
        "print('mmunified' in sys.modules)"
    )
    assert (path, imported) == (str(configs.config_root() / "yolor" / "a.py"), "False")


def test_mmengine_opens_a_file_in_the_model_zoos_format(tmp_path):
    path = tmp_path / "zoo.pth"
    torch.save({"weight": torch.tensor(3)}, path, _use_new_zipfile_serialization=False)
    printed = printed_by(
        "import sys\nfrom mmengine.runner import CheckpointLoader\n"
        f"print(int(CheckpointLoader.load_checkpoint({str(path)!r})['weight']))\n"
        "print('mmunified' in sys.modules)"
    )
    assert printed[-2:] == ["3", "False"]


def test_opencv_leaves_pytorch_all_its_threads():
    assert printed_by(
        "import cv2, ctypes, torch; print(ctypes.CDLL(torch._C.__file__).omp_get_dynamic())"
    ) == ["0"]
