"""`mmunified ensemble`: several Fast R-CNN or MultiPath checkpoints as one."""

from collections.abc import Sequence
from pathlib import Path

import torch

from mmunified.deploy.stored import StoredModel
from mmunified.engine.checkpoint_hook import TRAINED_ON_KEY
from mmunified.errors import UserError
from mmunified.workflows.storing import new_checkpoint_path, write_checkpoint


def ensemble(checkpoints: Sequence[str | Path], out: str | Path) -> dict:
    """The first model gives the image size, the proposals, the test settings and any masks."""
    out = new_checkpoint_path(out)
    if len(checkpoints) < 2:
        raise UserError("An ensemble needs at least two checkpoints")
    first, *others = members = list(map(StoredModel.read, checkpoints))
    for member in members:
        model = member.cfg.model
        if model.type != "RegionDetector" or model.get("ensemble"):
            raise UserError(f"{member.path} is not a single Fast R-CNN or MultiPath model")
        if member.classes != first.classes:
            raise UserError(f"{member.path} and {first.path} have other classes, or another order")
        if model.data_preprocessor != first.cfg.model.data_preprocessor:
            raise UserError(f"{member.path} and {first.path} normalise their images differently")
    first.cfg.model.ensemble = [member.cfg.model for member in others]
    state = first.state_dict | {
        f"ensemble.{index}.{key}": tensor
        for index, member in enumerate(others)
        for key, tensor in member.state_dict.items()
    }
    seen = sorted(set().union(*(member.trained_on for member in members)))
    meta = {
        "dataset_meta": first.meta["dataset_meta"],
        TRAINED_ON_KEY: torch.tensor(seen, dtype=torch.long),
    }
    return {**write_checkpoint(out, first.cfg, state, meta), "models": len(members)}
