import pytest
from mmengine.registry import init_default_scope

from unit_parts import write_eight_sets


@pytest.fixture(autouse=True)
def scope():
    init_default_scope("mmdet")


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """The eight generated sets and a tiny BERT, in a folder called data."""
    return write_eight_sets(tmp_path_factory.mktemp("eight") / "data")
