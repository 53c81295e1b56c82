"""Configs as data. MMEngine runs a config's text, and calls whatever its `type` names."""

import ast
import keyword
import math
import os
from collections.abc import Collection, Mapping
from typing import Any

import mmcv.ops
import mmdet.registry
import mmengine.registry
import numpy as np
from mmengine.config import Config
from mmengine.config.config import BASE_KEY, RESERVED_KEYS

from mmunified.errors import UserError

_LINE_LENGTH = 100
_INDENT = "    "

# Settings that the host looks up in a registry, which resolves a dotted name to any callable.
_REGISTRY_KEYS = {
    *("type", "constructor", "runner_type", "resize_type", "conv_type", "ema_type"),
    *("padding_mode", "collate_fn", "auto_wrap_policy", "param_init_fn", "check_fn"),
}
# Their values that are in no registry: RoI layers, NMS (which mmcv eval()s), clipping and padding.
_UNREGISTERED_NAMES = {
    *(name for name in mmcv.ops.__all__ if "RoI" in name),
    *("nms", "soft_nms", "nms_rotated", "norm", "value"),
    *("zeros", "circular", "constant", "edge", "symmetric"),
}
# The host imports a scope as a package, and eval()s a tracker's warp mode.
_SCOPES = ("mmdet", "mmengine")
_CHOICES = {
    "_scope_": _SCOPES,
    "default_scope": _SCOPES,
    "warp_mode": tuple(
        f"cv2.MOTION_{name}" for name in ("TRANSLATION", "EUCLIDEAN", "AFFINE", "HOMOGRAPHY")
    ),
}
# The host's data sets and metrics unpickle these files, and read YAML with the unsafe loader.
_FILE_KEY_ENDINGS = ("_file", "_ann")
_EXECUTABLE_SUFFIXES = (".pkl", ".pickle", ".npy", ".np", ".yaml", ".yml")


def parse_config(text: str, only: Collection[str] | None = None) -> Config:
    """Read `Config.pretty_text` or `config_text` without running it.

    Drops `custom_imports` and, with `only`, every other top-level setting that it does not name.
    """
    try:
        settings = dict(_assignment(statement) for statement in ast.parse(text).body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise UserError(
            f"The stored config is not plain data, and was not run: {error}. If you trust it, use "
            "it as a config file with mmdet's own tools."
        ) from error
    imports = settings.pop("custom_imports", None)
    settings = {name: value for name, value in settings.items() if only is None or name in only}
    if only and isinstance(loader := settings.get("test_dataloader", {}), dict):
        loader.get("dataset", {}).pop("proposal_file", None)  # a pickle, which is never opened
    try:
        check_types(settings)
    except UserError as error:
        modules = imports.get("imports") if isinstance(imports, dict) else None
        if modules in (None, "mmunified", ["mmunified"]):
            raise
        raise UserError(
            f"{error} The config's custom_imports, {modules!r}, are never followed."
        ) from None
    return Config(settings, cfg_text=text)


def check_types(settings: Any) -> None:
    """Refuse nested settings that would have the host call anything but a registered component."""
    _check(settings, "config", _registered_components())


def config_text(cfg: Config | Mapping[str, Any]) -> str:
    """The text of a config file that reads back equal to `cfg`, whatever its strings hold."""
    lines = []
    for name, value in cfg.items():
        if not _is_top_level_name(name):
            raise UserError(f"{name!r} cannot be the name of a top-level setting. Rename it.")
        lines.append(f"{name} = {_source(value, '', len(name) + 3)}\n")
    return "".join(lines)


def _assignment(statement: ast.stmt) -> tuple[str, Any]:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) if _is_top_level_name(name):
            return name, _value(statement.value)
    raise ValueError(f"line {statement.lineno} is not a setting")


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        # Config.pretty_text writes the bare words.
        case ast.Name(id="inf" | "nan" as word):
            return float(word)
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str(word))]):
            return float(word)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand)
        case ast.List(elts=items):
            return [_value(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value(item) for item in items)
        case ast.Dict(keys=keys, values=values):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(func=ast.Name(id="dict"), args=args, keywords=keywords):
            named: dict[Any, Any] = {item.arg: _value(item.value) for item in keywords}
            return dict(*map(_value, args), **named)
    raise ValueError(f"line {getattr(node, 'lineno', '?')} holds an expression")


def _registered_components() -> dict[str, Any]:
    members = [*vars(mmengine.registry).values(), *vars(mmdet.registry).values()]
    registries = [member for member in members if isinstance(member, mmengine.registry.Registry)]
    for registry in registries:  # One registry's imports also fill others.
        registry.import_from_location()
    return {
        scope + name: component
        for registry in registries
        for name, component in registry.module_dict.items()
        for scope in ("", "mmdet.", "mmengine.")
    }


def _check(settings: Any, where: str, registered: Mapping[str, Any]) -> None:
    if isinstance(settings, Config | Mapping):
        component = registered.get(str(settings.get("type")))
        ours = getattr(component, "__module__", "").startswith("mmunified.")
        for key, value in settings.items():
            _check_name(key, value, f"{where}.{key}", registered)
            if not ours and str(key).endswith(_FILE_KEY_ENDINGS):
                _check_file(value, f"{where}.{key}")
            _check(value, f"{where}.{key}", registered)
    elif isinstance(settings, list | tuple):
        for index, item in enumerate(settings):
            match item:
                case [str(key), value]:  # dict() and update() take pairs in place of a dict.
                    _check_name(key, value, f"{where}[{index}]", registered)
            _check(item, f"{where}[{index}]", registered)


def _check_name(key: Any, value: Any, where: str, registered: Mapping[str, Any]) -> None:
    if not isinstance(value, str) and not callable(value):
        return
    if key in _CHOICES and value not in _CHOICES[key]:
        raise UserError(f"{where} is {value!r}. Set it to one of {', '.join(_CHOICES[key])}.")
    if key in _REGISTRY_KEYS and value not in registered and value not in _UNREGISTERED_NAMES:
        raise UserError(
            f"{where} is {value!r}, which is not a registered name. If you trust the package that "
            "defines it, import that first."
        )


def _check_file(value: Any, where: str) -> None:
    for path in value if isinstance(value, list | tuple) else [value]:
        if str(path).lower().endswith(_EXECUTABLE_SUFFIXES):
            raise UserError(f"{where} is {path!r}, and reading it could run code. Use a JSON file.")


def _is_name(key: Any) -> bool:
    # Python normalises identifiers outside ASCII, which would change the key.
    return (
        isinstance(key, str)
        and key.isascii()
        and key.isidentifier()
        and not keyword.iskeyword(key)
        and not key.startswith("__")
    )


def _is_top_level_name(key: Any) -> bool:
    return _is_name(key) and key not in (BASE_KEY, "dict", "float", *RESERVED_KEYS)


def _source(value: Any, indent: str, column: int) -> str:
    """Python source for `value`, on one line if that fits from `column` on."""
    if isinstance(value, Mapping):
        as_call = all(map(_is_name, value))
        opening, closing = ("dict(", ")") if as_call else ("{", "}")
        items = [(f"{k}=" if as_call else f"{_source(k, '', 0)}: ", v) for k, v in value.items()]
    elif isinstance(value, list | tuple):
        opening, closing = "[]" if isinstance(value, list) else "()"
        items = [("", item) for item in value]
    else:
        return _literal(value)
    inner = indent + _INDENT
    parts = [label + _source(item, inner, len(inner + label)) for label, item in items]
    lone_comma = "," if opening == "(" and len(parts) == 1 else ""
    line = opening + ", ".join(parts) + lone_comma + closing
    if "\n" not in line and column + len(line) < _LINE_LENGTH:
        return line
    return opening + "\n" + "".join(f"{inner}{part},\n" for part in parts) + indent + closing


def _literal(value: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | os.PathLike):
        # Before parsing, Config.fromfile substitutes variables for {{ }} anywhere in the text.
        return repr(os.fspath(value)).replace("{{", r"\x7b\x7b")
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    raise UserError(f"{value!r} cannot be written to a config. Use text, numbers, lists and dicts.")
