"""`mmunified export`: a checkpoint as a file for another runtime, kept only if it agrees."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mmunified.cpc.folder import read_images
from mmunified.data.images import read_image
from mmunified.data.synthetic import generated_picture
from mmunified.deploy.export import checking, formats
from mmunified.deploy.export.description import Description
from mmunified.deploy.export.exporter import Exporter
from mmunified.deploy.stored import StoredModel
from mmunified.errors import UserError, check_choice
from mmunified.host.runner import merge_overrides, naming_bad_settings
from mmunified.ops.roi_pool import RoIMaxPool
from mmunified.workflows.evaluate import metric_settings, split_seed, with_detection_only
from mmunified.workflows.quantising import Quantiser, spread
from mmunified.workflows.settings import set_size
from mmunified.workflows.writing import writing_to


def export(
    checkpoint: str | Path,
    out: str | Path,
    format: str | None = None,
    task: str | None = None,
    size: int | None = None,
    data: str | Path | None = None,
    int8: bool = False,
    max_loss: float = 0.01,
    given_proposals: bool = False,
    cfg_options: dict | None = None,
) -> dict:
    """Returns the ``export``, its ``files``, and the ``checks`` that it passed.

    Args:
        out: A .onnx, .xml or .engine file, or a folder for one.
        format: "onnx", "openvino" or "tensorrt"; by default that of ``out``, or else ONNX.
        size: The long side that the network sees, in place of the checkpoint's.
        data: Images to check on, and to calibrate ``int8`` with.
        max_loss: The AP that ``int8`` may lose on the validation split.
        given_proposals: The export takes proposals, in place of the model's RPN.
    """
    name = format or formats.format_of(Path(out)) or "onnx"
    path = _free_path(Path(out).absolute(), name)
    _check_request(checkpoint, name, int8, data)
    folder = read_images(data) if data else None
    exporter, description = _start(checkpoint, task, size, given_proposals, cfg_options)
    _check_model(exporter, name, int8)

    pictures = [generated_picture(seed) for seed in range(3)]
    if folder:
        pictures = [read_image(file) for file in (spread(folder, "val", 3) * 3)[:3]]
    cases = exporter.cases(pictures)
    quantiser = Quantiser(exporter, folder, cases[-1], max_loss) if int8 and folder else None

    result: dict[str, Any] = {"export": str(path), "format": name, "notes": []}
    with _staged(path) as (stage, scratch):
        made = (scratch if int8 else stage) / path.name
        onnx = made if name == "onnx" else scratch / "graph.onnx"
        exporter.write_onnx(onnx, description, pictures[0])
        if name != "onnx":
            formats.format_module(name).convert(onnx, made, description)
        result["checks"] = exporter.check(made, cases, checking.FLOAT32)
        if quantiser:
            quantiser.write(made, stage / path.name, result)
        files = sorted(stage.iterdir())
        result["files"] = [str(path.with_name(file.name)) for file in files]
        result["megabytes"] = sum(file.stat().st_size for file in files) / 1e6
    if exporter.task.detects and not any("matched" in one for one in result["checks"]):
        result["notes"].append("Nothing stood out in those images: check on yours with --data")
    return result | {"inputs": description.inputs, "outputs": description.outputs}


def _free_path(out: Path, name: str) -> Path:
    check_choice("format", name, formats.SUFFIXES)
    path = formats.file_for(out, name)
    if formats.format_of(path) != name or out.suffix.lower() in (".pth", ".pt", ".bin"):
        raise UserError(f"--out {out} must be a folder, or end in {formats.SUFFIXES[name]}")
    for file in formats.files_of(path):
        if os.path.lexists(file):
            raise UserError(f"{file} exists. Remove it, or choose another --out")
    return path


def _check_request(checkpoint: str | Path, name: str, int8: bool, data: str | Path | None) -> None:
    if formats.find_export(checkpoint):
        raise UserError(f"{checkpoint} is an export already: give its checkpoint")
    if int8 and (name != "openvino" or not data):
        raise UserError("--int8 needs --format openvino, and --data to calibrate on")
    if name == "tensorrt" and not torch.cuda.is_available():
        raise UserError("TensorRT builds on the GPU that it will run on, and there is none here")
    for package in (*formats.format_module(name).PACKAGES, *["nncf"] * int8):
        formats.runtime(package, name)


def _start(
    checkpoint: str | Path,
    task: str | None,
    size: int | None,
    given_proposals: bool,
    cfg_options: dict | None,
) -> tuple[Exporter, Description]:
    stored = StoredModel.read(checkpoint)
    merge_overrides(stored.cfg, cfg_options)
    if size:
        set_size(stored.cfg, size)
    with naming_bad_settings():
        exporter = Exporter(stored, task, given_proposals)
    if not exporter.task.detects:
        return exporter, exporter.description()
    meta = stored.dataset_meta(exporter.task.name)
    return exporter, exporter.description(
        dataset_meta={key: meta[key] for key in ("category_ids", "image_side") if key in meta},
        evaluator=metric_settings(with_detection_only(stored, exporter.task.name)),
        split_seed=split_seed(stored),
        trained_on=sorted(stored.trained_on),
    )


def _check_model(exporter: Exporter, name: str, int8: bool) -> None:
    if int8 and not set(exporter.inputs) <= {"images", "score"}:
        raise UserError(
            "--int8 calibrates on images alone, and this model takes more: leave it out"
        )
    if name == "tensorrt" and any(isinstance(m, RoIMaxPool) for m in exporter.graph.modules()):
        raise UserError(
            "TensorRT has no RoI max pooling: use --format onnx, or train with RoIAlign"
        )


@contextmanager
def _staged(path: Path) -> Iterator[tuple[Path, Path]]:
    """A folder whose files appear beside ``path`` if the block succeeds, and one for scratch."""
    nearest = next(folder for folder in path.parents if os.path.exists(folder))
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=nearest) as scratch:
            (stage := Path(scratch, "stage")).mkdir()
            yield stage, Path(scratch)
            with writing_to(path):
                for file in sorted(stage.iterdir(), key=lambda file: file.name == path.name):
                    file.rename(path.with_name(file.name))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out") from error
