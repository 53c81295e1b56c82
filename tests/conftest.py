import os
from pathlib import Path

import pytest
import torch


def pytest_itemcollected(item):
    if item.path.parent.name in ("host", "ops"):
        item.add_marker("legacy")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def shared():
    """The folder that holds data/ and specs/, which are not in the repository."""
    if not os.environ.get("MMUNIFIED_TEST_DATA"):
        pytest.skip("set MMUNIFIED_TEST_DATA to the folder that holds data/ and specs/")
    return Path(os.environ["MMUNIFIED_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small generated data set, in a folder with an awkward name."""
    from mmunified.data.synthetic import write_shapes

    folder = tmp_path_factory.mktemp("data") / "l'été 2"
    write_shapes(folder, {"train": 96, "val": 16, "test": 16}, size=96)
    return folder


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """The result of a short `mmunified train` on `shapes`."""
    from commands import result

    out = tmp_path_factory.mktemp("run")
    return result(
        "train", "yolor-tiny", "--data", shapes, "--out", out, "--size", 96, "--epochs", 20
    )


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """UniT's eight generated sets and a tiny BERT, in a folder called data."""
    from unit_parts import write_eight_sets

    return write_eight_sets(tmp_path_factory.mktemp("eight") / "data")
