"""Compiles mmcv's own ops for the installed torch, from the sources that mmcv-lite ships."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import mmcv
import ninja
import torch
from torch.utils import cpp_extension

from mmunified.errors import UserError
from mmunified.host.built_ops import FOLDER_VARIABLE, library_path

SOURCES = Path(mmcv.__file__).parent / "ops" / "csrc"


def build_ops(cuda: bool | None = None) -> dict[str, Any]:
    """Compile the ops unless that is done. Processes started afterwards use them.

    Args:
        cuda: Whether to compile the CUDA kernels too. By default, if there is a GPU.

    Returns:
        The `library`'s path, whether it has `cuda` kernels, and whether this call `compiled` it.
    """
    if cuda is None:
        cuda = torch.cuda.is_available()
    library = library_path(cuda)
    missing = not library.is_file()
    if missing:
        _check_tools(cuda)
        # Built aside and renamed, so that an interrupted build leaves nothing to import.
        with _scratch_folder(library.parent) as scratch:
            _compile(Path(scratch), cuda).replace(library)
    return {"library": str(library), "cuda": cuda, "compiled": missing}


def _check_tools(cuda: bool) -> None:
    compiler = cpp_extension.get_cxx_compiler()
    if not shutil.which(compiler):
        raise UserError(f"The C++ compiler '{compiler}' is missing. Install g++, or set CXX.")
    if not cuda:
        return
    if not torch.version.cuda:
        raise UserError(f"torch {torch.__version__} has no CUDA support. Install a CUDA build.")
    if not cpp_extension.CUDA_HOME:
        raise UserError(
            f"No CUDA toolkit was found. Install CUDA {torch.version.cuda}, which this torch was "
            "built with, or set CUDA_HOME to it."
        )
    if not torch.cuda.is_available() and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        raise UserError(
            "There is no GPU to compile for. Name its architecture, as in TORCH_CUDA_ARCH_LIST=9.0."
        )


def _scratch_folder(parent: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=parent)
    except OSError as error:
        raise UserError(
            f"Cannot write to {parent}: {error.strerror}. Set {FOLDER_VARIABLE} to another folder."
        ) from error


def _compile(folder: Path, cuda: bool) -> Path:
    patterns = ["*.cpp", "cpu/*.cpp", *(["cuda/*.cpp", "cuda/*.cu"] if cuda else [])]
    units = []
    for pattern in patterns:
        for source in sorted((SOURCES / "pytorch").glob(pattern)):
            # torch names an object after its source file, and mmcv reuses names across folders.
            unit = folder / f"{source.parent.name}_{source.name}"
            unit.write_text(f'#include "{source.as_posix()}"\n', encoding="utf-8")
            units.append(str(unit))
    flags = ["-O2", "-w", *(["-DMMCV_WITH_CUDA"] if cuda else [])]
    # torch looks for ninja on PATH, which lacks it unless the environment is activated.
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR
    try:
        cpp_extension.load(
            "_ext",
            units,
            extra_cflags=flags,
            extra_cuda_cflags=flags,
            extra_include_paths=[str(SOURCES / name) for name in ("common", "common/cuda")],
            build_directory=str(folder),
        )
    except RuntimeError as error:
        log = folder.parent / "build.log"
        log.write_text(str(error), encoding="utf-8")
        raise UserError(
            f"mmcv's ops did not compile for torch {torch.__version__}; see {log}. Set CXX to a "
            "newer compiler or, if memory ran out, set MAX_JOBS=1."
        ) from error
    return folder / f"_ext{cpp_extension.LIB_EXT}"
