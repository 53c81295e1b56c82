"""The shipped models, by the short names of their metafiles."""

from pathlib import Path

import yaml
from mmengine.config import Config

from mmunified.errors import UserError
from mmunified.host.configs import config_root


def list_models() -> dict:
    """Under ``models``, each one's ``name``, ``config`` path and ``description``."""
    root = config_root()
    models = [
        {
            "name": model["Name"],
            "config": str(root.parent / model["Config"]),
            "description": model["Description"],
        }
        for metafile in sorted(root.glob("*/metafile.yml"), reverse=True)
        for model in yaml.safe_load(metafile.read_bytes())["Models"]
    ]
    return {"models": models}


def load_config(model: str | Path) -> Config:
    """The config of a short name or a path."""
    paths = {entry["name"]: entry["config"] for entry in list_models()["models"]}
    path = Path(paths.get(str(model), model))
    if not path.is_file() or path.suffix != ".py":
        raise UserError(
            f"{model} is neither a config file nor a model's name. `mmunified list` shows the names"
        )
    try:
        return Config.fromfile(path, format_python_code=False)
    except UserError:
        raise
    except Exception as error:  # A config is a program, and can fail in any way.
        raise UserError(f"Cannot read the config {path}: {error!r}") from error
