"""What the settings in someone else's file may ask for.

MMEngine calls whatever a `type` names. Of the registered components, a few open or run other files,
use the network, or write where they are told to. They are listed here from the source of mmdet 3.3.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import mmcv.ops
import mmdet.registry
import mmengine.registry
from mmengine.config import Config

from mmunified.errors import UserError

MAX_SIDE = 16_384  # of an image, in a pipeline

# Settings that the host looks up in a registry, which resolves a dotted name to any callable.
_REGISTRY_KEYS = {
    *("type", "constructor", "runner_type", "resize_type", "conv_type", "ema_type"),
    *("padding_mode", "collate_fn", "auto_wrap_policy", "param_init_fn", "check_fn"),
}
# Their values that are in no registry: RoI layers, NMS (which mmcv eval()s), clipping, padding, and
# the layers of Cascade RPN and FPG.
_UNREGISTERED_NAMES = {
    *(name for name in mmcv.ops.__all__ if "RoI" in name),
    *("nms", "soft_nms", "nms_rotated", "norm", "value"),
    *("zeros", "circular", "constant", "edge", "symmetric"),
    *("dilation", "offset", "conv", "interpolation_conv", "last_conv"),
}
# The host imports a scope as a package.
_SCOPE_KEYS, _SCOPES = ("_scope_", "default_scope"), ("mmdet", "mmengine")
_SIDE_KEYS = ("size", "scale", "img_scale", "pad_to", "size_divisor", "pad_size_divisor")

_OUTWARD_COMPONENTS = {
    # They run a config file, unpickle a file, or eval() a setting.
    *("KnowledgeDistillationSingleStageDetector", "Detectron2Wrapper", "AppearanceFreeLink"),
    *("CameraMotionCompensation", "RFSearchHook", "ExportedModel"),
    # They fetch from the hub, or start a profiler that writes.
    *("BertModel", "ATSSVLFusionHead", "RandomSamplingNegPos", "ProfilerHook", "NPUProfilerHook"),
}
# The host's other metrics and back ends write, upload or download by default.
_INWARD_KINDS = {
    "BaseMetric": ("CocoMetric", "VOCMetric"),
    "BaseVisBackend": ("LocalVisBackend", "TensorboardVisBackend"),
}
_PLACE_KEY = re.compile(r"(dir|_path|_save_file|_tmpl|^outfile_prefix|^pretrained)$")
# A storage back end can extend sys.path, and torch.compile's options name a program.
_PROGRAM_KEYS = ("backend_args", "file_client_args", "compile")
# Whoever starts a model from stored settings replaces these.
_REPLACED_KEYS = ("checkpoint", "load_from", "work_dir")
# The host's data sets and metrics unpickle these files, and read YAML with the unsafe loader.
_FILE_KEY_ENDINGS = ("_file", "_ann")
_EXECUTABLE_SUFFIXES = (".pkl", ".pickle", ".npy", ".np", ".yaml", ".yml")


def check_types(settings: Any, vouched: Any = ()) -> None:
    """Refuse nested settings that would run code, use the network or write to a place of theirs.

    Args:
        vouched: The user's own settings. What they hold may also reach outside.
    """
    registered = _registered_components()
    entries = list(_entries(vouched, ""))
    own = {repr(_plain(value)) for _, _, value, _ in entries}
    # Such as Albu's steps. A dotted name could be any function.
    names = {*registered, *(v for _, key, v, _ in entries if key == "type" and _is_word(v))}
    for where, key, value, holder in _entries(settings, "config"):
        _check_name(key, value, where, names)
        if key in _SIDE_KEYS and _least(value) > MAX_SIDE:
            raise UserError(f"{where} is {value!r}, over the limit of {MAX_SIDE:,}. Lower it.")
        ours = getattr(registered.get(holder), "__module__", "").startswith("mmunified.")
        is_outward = (
            (_is_place(key, value) and not _is_users(registered.get(holder)))
            or (key in _REGISTRY_KEYS and _is_outward(registered.get(str(value))))
            or (not ours and _is_executable_file(key, value))
        )
        if is_outward and repr(_plain(value)) not in own:
            raise UserError(
                f"{where} is {value!r}, which could run code, use the network or write elsewhere. "
                "If you trust it, use mmdet's own tools or, to resume, repeat it in --cfg-options."
            )


def confined(settings: Any) -> Any:
    """A copy without the places and metrics that a trained model has no more need of."""
    registered = _registered_components()

    def is_foreign_metric(part: Any) -> bool:
        kind = registered.get(str(part.get("type"))) if isinstance(part, Mapping) else None
        return "BaseMetric" in _lineage(kind) and _is_outward(kind)

    def copy(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return type(part)(copy(item) for item in part if not is_foreign_metric(item))
        if not isinstance(part, Mapping):
            return part
        if is_foreign_metric(part):
            return {"type": "CocoMetric"}
        is_users = _is_users(registered.get(str(part.get("type"))))
        return {
            key: copy(value)
            for key, value in part.items()
            if key != "proposal_file" and (is_users or not _is_place(key, value))
        }

    return copy(settings)


def _entries(settings: Any, where: str) -> Iterator[tuple[str, Any, Any, str]]:
    """Each nested setting's place, key and value, and the type of the component that it is for."""
    if isinstance(settings, Config | Mapping):
        for key, value in settings.items():
            yield f"{where}.{key}", key, value, str(settings.get("type"))
            yield from _entries(value, f"{where}.{key}")
    elif isinstance(settings, list | tuple):
        for index, item in enumerate(settings):
            # In place of a dict, dict() and update() take pairs, and a dict's two keys are one.
            if isinstance(item, list | tuple | Mapping) and len(item) == 2:
                key, value = item
                if isinstance(key, str) and not (isinstance(item, Mapping) and _is_word(value)):
                    yield f"{where}[{index}]", key, value, ""
            yield from _entries(item, f"{where}[{index}]")


def _is_word(key: Any) -> bool:
    return str(key).isidentifier()


def _plain(value: Any) -> Any:
    return value.to_dict() if hasattr(value, "to_dict") else value


def _least(value: Any) -> float:
    numbers = value if isinstance(value, list | tuple) else [value]
    return min((one for one in numbers if isinstance(one, int | float)), default=0)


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


def _check_name(key: Any, value: Any, where: str, registered: Collection[str]) -> None:
    if not isinstance(value, str) and not callable(value):
        return
    if key in _SCOPE_KEYS and value not in _SCOPES:
        raise UserError(f"{where} is {value!r}. Set it to one of {', '.join(_SCOPES)}.")
    if key in _REGISTRY_KEYS and value not in registered and value not in _UNREGISTERED_NAMES:
        raise UserError(
            f"{where} is {value!r}, which is not a registered name. If you trust the package that "
            "defines it, import that first."
        )


def _lineage(component: Any) -> list[str]:
    return [one.__name__ for one in getattr(component, "__mro__", ())]


def _is_users(component: Any) -> bool:
    """A network part that the user has imported may need its paths, and they trust it."""
    package = getattr(component, "__module__", "").partition(".")[0]
    inherited = {one.__module__.partition(".")[0] for one in getattr(component, "__mro__", ())}
    is_plain = "Module" in _lineage(component) and "mmdet" not in inherited
    return is_plain and package not in ("torch", "mmengine", "mmcv", "mmunified")


def _is_outward(component: Any) -> bool:
    names = _lineage(component)
    is_hosts = getattr(component, "__module__", "").startswith(("mmdet.", "mmengine."))
    return not _OUTWARD_COMPONENTS.isdisjoint(names) or any(
        is_hosts and kind in names and names[0] not in kept for kind, kept in _INWARD_KINDS.items()
    )


def _is_place(key: Any, value: Any) -> bool:
    if key in _PROGRAM_KEYS:
        return isinstance(value, Mapping | list | tuple) and len(value) > 0
    if not isinstance(value, str) or key in _REPLACED_KEYS:
        return False
    return "://" in value or _PLACE_KEY.search(str(key)) is not None


def _is_executable_file(key: Any, value: Any) -> bool:
    paths = value if isinstance(value, list | tuple) else [value]
    return str(key).endswith(_FILE_KEY_ENDINGS) and any(
        str(path).lower().endswith(_EXECUTABLE_SUFFIXES) for path in paths
    )
