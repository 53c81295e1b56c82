"""Import hooks that mmunified.pth installs whenever Python starts.

mmdet's scripts import mmcv and parse a config before `custom_imports` can import mmunified, and
stock configs never do. So the adaptations that they need are applied as the host is imported.
Every Python process pays for this module: it imports nothing more until a hook fires.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# A module of the host, and the module of mmunified.host that is imported right after it.
ADAPTATIONS = {
    "mmengine": "configs",
    "mmengine.utils": "new_python",
    "mmengine.model": "distributed",
    "mmengine.runner": "safe_globals",
    "mmengine.runner.checkpoint": "old_format",
}


def _spec_of_our_file(name: str, *path: str) -> "ModuleSpec":
    from importlib.util import find_spec, spec_from_file_location

    package = find_spec("mmunified")
    assert package and package.origin
    spec = spec_from_file_location(name, os.path.join(os.path.dirname(package.origin), *path))
    assert spec
    return spec


def import_alone(module: str) -> "ModuleType":
    """Import one module without mmunified/__init__.py, which needs the host and registers parts."""
    from importlib.util import module_from_spec

    name = f"mmunified.{module}"
    if name not in sys.modules:
        spec = _spec_of_our_file(name, module.replace(".", os.sep) + ".py")
        assert spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


class AdaptAfterImport:
    """First among the finders: has the others find a module, and adapts it once it has run."""

    def find_spec(self, name: str, *where: object) -> "ModuleSpec | None":
        if name not in ADAPTATIONS:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, AdaptAfterImport))
        specs = (finder.find_spec(name, *where) for finder in others)  # type: ignore[arg-type]
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: "ModuleType") -> None:
                execute(module)
                import_alone(f"host.{ADAPTATIONS[name]}")

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


class SupplyMmcvOps:
    """Last among the finders, so asked for `mmcv._ext` only where mmcv has no compiled one."""

    def find_spec(self, name: str, *where: object) -> "ModuleSpec | None":
        if name != "mmcv._ext":
            return None
        from importlib.util import spec_from_file_location

        if library := import_alone("host.built_ops").usable_library():
            return spec_from_file_location(name, library)
        return _spec_of_our_file(name, "ops", "mmcv_substitutes.py")


# Where OpenCV shares PyTorch's OpenMP, as conda's does, importing it lets a busy machine run a
# parallel region with fewer threads. A convolution's backward pass then waits for them for ever.
os.environ.setdefault("OPENCV_FOR_OPENMP_DYNAMIC_DISABLE", "1")
sys.meta_path.insert(0, AdaptAfterImport())
sys.meta_path.append(SupplyMmcvOps())
