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
