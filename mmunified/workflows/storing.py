"""Writing a checkpoint that no training run made, with its config beside it."""

import os
from pathlib import Path

import torch
from mmengine.config import Config
from torch import Tensor

from mmunified.engine.checkpoint_hook import FORMAT_KEY, FORMAT_VERSION
from mmunified.errors import UserError
from mmunified.host.safe_config import config_text


def new_checkpoint_path(out: str | Path) -> Path:
    """Refuses a name that is taken, or whose config's is."""
    out = Path(out).absolute()
    if out.suffix != ".pth":
        raise UserError(f"{out} must end in .pth")
    for path in (out, out.with_suffix(".py")):
        if os.path.lexists(path):
            raise UserError(f"{path} exists. Remove it, or choose another name for the output")
    return out


def write_checkpoint(
    path: Path, cfg: Config, state_dict: dict[str, Tensor], meta: dict
) -> dict[str, str]:
    """Returns the two paths. The checkpoint appears last, and only when it is complete."""
    imports = {"custom_imports": {"imports": ["mmunified"]}, "default_scope": "mmdet"}
    text, config_path = config_text({**imports, **cfg}), path.with_suffix(".py")
    meta = {**meta, "cfg": text, FORMAT_KEY: FORMAT_VERSION}
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                torch.save({"meta": meta, "state_dict": state_dict}, file)
            config_path.write_text(text, "utf-8")
            os.replace(partial, path)
        except BaseException:
            partial.unlink(missing_ok=True)
            config_path.unlink(missing_ok=True)
            raise
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter.
        raise UserError(f"Cannot write {path}: {error}. Choose another place") from error
    return {"checkpoint": str(path), "config": str(config_path)}
