"""Writing a checkpoint that no training run made, with its config beside it."""

import os
from pathlib import Path

from mmengine.config import Config
from torch import Tensor

from mmunified.engine.checkpoint_hook import FORMAT_KEY, FORMAT_VERSION
from mmunified.engine.saving import replacing, save_checkpoint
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
    with replacing(config_path) as partial:
        partial.write_text(text, "utf-8")
    try:
        save_checkpoint({"meta": meta, "state_dict": state_dict}, path)
    except BaseException:
        config_path.unlink()
        raise
    return {"checkpoint": str(path), "config": str(config_path)}
