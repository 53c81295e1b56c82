"""Finds our configs, and lets any config inherit from them as `mmunified::folder/name.py`.

MMEngine accepts only a fixed list of packages there, and would stamp the package's name on the
inherited components as their scope, while ours live in mmdet's.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

PREFIX = "mmunified::"

_stock_get_cfg_path = Config._get_cfg_path


def config_root() -> Path:
    """The configs folder: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def components(settings: Any) -> Iterator[dict]:
    """Every dict in nested settings, outermost first."""
    if isinstance(settings, dict):
        yield settings
    if isinstance(settings, Config | Mapping):
        settings = list(settings.values())
    if isinstance(settings, list | tuple):
        for item in settings:
            yield from components(item)


def _get_cfg_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
    if cfg_path.startswith(PREFIX):
        return str(config_root() / cfg_path.removeprefix(PREFIX)), None
    return _stock_get_cfg_path(cfg_path, filename)


Config._get_cfg_path = staticmethod(_get_cfg_path)
