"""Lets MMEngine open mmdet's model zoo, whose format `torch.load` refuses in torch 2.16."""

import os
import zipfile
from pickle import UnpicklingError
from typing import Any

from mmengine.runner.checkpoint import CheckpointLoader
from mmengine.runner.checkpoint import load_from_local as _stock_load


@CheckpointLoader.register_scheme("", force=True)
def load_from_local(filename: str, map_location: Any) -> Any:
    path = os.path.expanduser(filename)
    try:
        return _stock_load(path, map_location)
    except UnpicklingError:
        if zipfile.is_zipfile(path):
            raise
    from mmunified.host.checkpoints import read_checkpoint  # The host is whole by now.

    return read_checkpoint(path)
