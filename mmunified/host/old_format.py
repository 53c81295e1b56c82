"""Lets MMEngine open mmdet's model zoo, whose format `torch.load` refuses in torch 2.16."""

import os
from pickle import UnpicklingError
from typing import Any

from mmengine.runner.checkpoint import CheckpointLoader
from mmengine.runner.checkpoint import load_from_local as _stock_load

from _mmunified_startup import import_alone


@CheckpointLoader.register_scheme("", force=True)
def load_from_local(filename: str, map_location: Any) -> Any:
    path = os.path.expanduser(filename)
    try:
        return _stock_load(path, map_location)
    except UnpicklingError:
        with open(path, "rb") as file:
            if file.read(2) == b"PK":  # today's format, a zip file
                raise
    import_alone("errors")
    return import_alone("host.checkpoints").read_checkpoint(path)
