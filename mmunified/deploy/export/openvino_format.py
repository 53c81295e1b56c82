"""OpenVINO's IR, a .xml with a .bin, in float32 or with an int8 backbone."""

import logging
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from mmunified.deploy.export.description import KEY, Description
from mmunified.deploy.export.formats import Arrays, Session, runtime

PACKAGES = ("onnx", "openvino")
# A node's name holds the modules that it ran in. Resizing, heads and boxes need full precision.
_QUANTISED = re.compile(r"/(backbone|neck|towers\.\d+)/")


@cache
def _core() -> Any:
    """Each core gives its thread a signal stack. Freed out of turn, two leave an unmapped one."""
    return runtime("openvino", "openvino").Core()


def convert(onnx: Path, path: Path, description: Description) -> None:
    ov = runtime("openvino", "openvino")
    model = ov.convert_model(onnx)
    model.set_rt_info(description.to_json(), KEY)
    ov.save_model(model, path, compress_to_fp16=False)


def quantise(source: Path, path: Path, calibration: Iterable[Arrays], count: int) -> None:
    """``calibration`` holds ``count`` inputs, and is read several times."""
    ov, nncf = runtime("openvino", "openvino"), runtime("nncf", "openvino")
    nncf.set_log_level(logging.ERROR)
    model = _core().read_model(source)
    nodes = [node.get_friendly_name() for node in model.get_ops() if node.get_input_size()]
    kept = [name for name in nodes if not _QUANTISED.search(name)]
    quantised = nncf.quantize(
        model,
        nncf.Dataset(calibration),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=count,
        ignored_scope=nncf.IgnoredScope(names=kept, validate=False),
    )
    ov.save_model(quantised, path, compress_to_fp16=False)


def described(path: Path) -> str | None:
    model = _core().read_model(path)
    return model.get_rt_info(KEY).astype(str) if model.has_rt_info(KEY) else None


def start(path: Path, on_gpu: bool) -> Session:
    # Left to itself, OpenVINO computes even the boxes in 16 bits on a CPU that has them.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = _core().compile_model(path, "CPU", settings)
    names = [output.get_node().get_friendly_name().partition("/")[0] for output in compiled.outputs]

    def run(inputs: Arrays) -> Arrays:
        return dict(zip(names, compiled(inputs).to_tuple(), strict=True))

    return Session(run, "cpu")
