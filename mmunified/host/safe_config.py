"""Configs as data. MMEngine would run their text."""

import ast
import keyword
import math
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.config.config import BASE_KEY, RESERVED_KEYS

from mmunified.errors import UserError
from mmunified.host.safe_settings import check_types, confined

_LINE_LENGTH = 100
_INDENT = "    "


def parse_config(text: str, only: Collection[str] | None = None, vouched: Any = ()) -> Config:
    """Read `Config.pretty_text` or `config_text` without running it, and drop `custom_imports`.

    Args:
        only: For a trained model: keeps these top-level settings alone, `confined`.
        vouched: As for `check_types`.
    """
    try:
        settings = dict(_assignment(statement) for statement in ast.parse(text).body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise UserError(
            f"The stored config is not plain data, and was not run: {error}. If you trust it, use "
            "it as a config file with mmdet's own tools."
        ) from error
    imports = settings.pop("custom_imports", None)
    if only is not None:
        settings = confined({name: value for name, value in settings.items() if name in only})
    try:
        check_types(settings, vouched)
    except UserError as error:
        modules = imports.get("imports") if isinstance(imports, dict) else None
        if modules in (None, "mmunified", ["mmunified"]):
            raise
        raise UserError(
            f"{error} The config's custom_imports, {modules!r}, are never followed."
        ) from None
    return Config(settings, cfg_text=text)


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
        case ast.Constant(value=None | str() | int() | float() as value):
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
