import os
import pickle
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint

both_formats = pytest.mark.parametrize("zipped", [True, False])
needs_safe_globals = pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.load is unsafe")


class Call:
    """Unpickles as a call, whose result is then given `state`."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = (function, arguments, state)

    def __reduce__(self):
        return self.reduced


class Inert:
    pass


def saved(folder, content, zipped=True):
    torch.save(content, folder / "model.pth", _use_new_zipfile_serialization=zipped)
    return folder / "model.pth"


def check_round_trip(load, folder, zipped):
    state = torch.nn.BatchNorm1d(3).bfloat16().state_dict()
    meta = {"seed": np.int64(7), "milestones": Counter([8, 11]), "size": ConfigDict(side=320)}
    logs = {"loss": HistoryBuffer([1.0, 4.0], [1, 1]), "unused": HistoryBuffer()}
    loaded = load(saved(folder, {"state_dict": state, "meta": meta, "logs": logs}, zipped))
    torch.testing.assert_close(loaded["state_dict"], state, rtol=0, atol=0)
    assert loaded["state_dict"]._metadata == state._metadata
    assert loaded["meta"] == meta
    assert loaded["logs"]["loss"].statistics("mean") == 2.5


@both_formats
def test_reads_what_mmengine_stores(tmp_path, zipped):
    check_round_trip(read_checkpoint, tmp_path, zipped)


def test_torch_load_reads_what_mmengine_stores(tmp_path):
    check_round_trip(torch.load, tmp_path, zipped=True)


@both_formats
def test_mmengine_reads_what_it_stores(tmp_path, zipped):
    check_round_trip(lambda path: CheckpointLoader.load_checkpoint(str(path)), tmp_path, zipped)


@needs_safe_globals
@both_formats
def test_mmengine_runs_no_call(tmp_path, zipped):
    path = saved(tmp_path, {"meta": Call(os.mkdir, str(tmp_path / "made"))}, zipped)
    with pytest.raises((UserError, pickle.UnpicklingError), match="mkdir"):
        CheckpointLoader.load_checkpoint(str(path))
    assert not (tmp_path / "made").exists()


@both_formats
def test_a_call_is_refused_by_name(tmp_path, zipped):
    path = saved(tmp_path, {"meta": Call(os.mkdir, str(tmp_path / "ran"))}, zipped)
    with pytest.raises(UserError, match=r"\.mkdir, which could run code"):
        read_checkpoint(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "value, reason",
    [
        (Call(getattr, HistoryBuffer, "__init__"), "attribute '__init__'"),
        (Call(getattr, HistoryBuffer, "min", state={"changed": True}), "change to a class"),
        (np.array([None]), "array of type object"),
    ],
)
def test_allowed_names_lead_nowhere_else(tmp_path, value, reason):
    with pytest.raises(UserError, match=reason):
        read_checkpoint(saved(tmp_path, {"meta": value}))
    assert not hasattr(HistoryBuffer.min, "changed")


@needs_safe_globals
def test_torch_load_gains_no_real_getattr(tmp_path):
    with pytest.raises(pickle.UnpicklingError, match="__init__"):
        torch.load(saved(tmp_path, Call(getattr, HistoryBuffer, "__init__")))


def test_torchscript_is_refused(tmp_path):
    with zipfile.ZipFile(saved(tmp_path, {}), "a") as archive:
        archive.writestr("model/constants.pkl", pickle.dumps(()))  # by which torch.load knows one
    with pytest.raises(UserError, match="TorchScript"):
        read_checkpoint(tmp_path / "model.pth")


def test_stand_ins_receive_a_pickled_module(tmp_path):
    layer = torch.nn.Linear(2, 3)
    path = saved(tmp_path, {"model": layer})
    model = read_checkpoint(path, {"torch.nn.modules.linear.Linear": Inert})["model"]
    assert type(model) is Inert
    assert model._parameters["weight"].equal(layer.weight)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>Quota exceeded</html>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"\x89PNG\r\n", "is not a PyTorch checkpoint"),
    ],
)
def test_other_content_is_named(tmp_path, content, cause):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(UserError, match=f"model.pth {cause}"):
        read_checkpoint(tmp_path / "model.pth")


def test_a_few_bytes_cannot_stand_for_a_huge_tensor(tmp_path):
    assert read_checkpoint(saved(tmp_path, {"ids": torch.ones(1).expand(512)}))["ids"].sum() == 512
    with pytest.raises(UserError, match="damaged"):
        read_checkpoint(saved(tmp_path, {"ids": torch.ones(1).expand(10**12)}))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match="absent.pth: No such file"):
        read_checkpoint(tmp_path / "absent.pth")


def test_a_bare_tensor_is_no_checkpoint(tmp_path):
    with pytest.raises(UserError, match="holds a Tensor"):
        read_checkpoint(saved(tmp_path, torch.zeros(1)))


@both_formats
def test_truncation_anywhere_is_named(tmp_path, zipped):
    path = saved(tmp_path, {"weight": torch.ones(100)}, zipped)
    content = path.read_bytes()
    for length in range(16, len(content), 23):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match="truncated"):
            read_checkpoint(path)
