"""The `mmunified` command. Importing the package takes seconds, so arguments are parsed first."""

import atexit
import gc
import os
import runpy
import sys
from importlib.util import find_spec


def _end_standard_error() -> None:
    """Once Python has ended, Triton's bindings would list the frozen objects as leaks."""
    sys.stdout.flush()  # while a full disk can still be reported
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _import_package() -> None:
    """Its million objects stay to the end, so the garbage collector need never visit them."""
    atexit.register(_end_standard_error)  # first, so that it runs last
    gc.disable()
    # If it is installed, mmdet imports it, and with it pandas, only to colour tracks.
    sys.modules["seaborn"] = None  # type: ignore[assignment]
    import mmunified  # noqa: F401

    del sys.modules["seaborn"]
    gc.freeze()
    gc.enable()


def main() -> None:
    package = find_spec("mmunified")
    assert package and package.origin
    parser = runpy.run_path(os.path.join(os.path.dirname(package.origin), "cli", "parser.py"))
    arguments = parser["build_parser"]().parse_args()
    # MMEngine chooses its device when it is imported.
    device = getattr(arguments, "device", None)
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif device and ":" in device:
        index = int(device.partition(":")[2])
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = [str(index)] if visible is None else visible.split(",")[index : index + 1]
        os.environ["CUDA_VISIBLE_DEVICES"] = "".join(chosen)

    _import_package()
    from mmunified.cli.main import run

    sys.exit(run(arguments))


if __name__ == "__main__":
    main()
