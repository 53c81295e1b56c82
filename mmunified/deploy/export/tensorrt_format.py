"""A TensorRT engine, with its description in a file beside it. This has not yet run on a GPU.

An engine is compiled GPU code, so only those that were built by this user are loaded.
"""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from platformdirs import user_state_path

from mmunified.deploy.export.description import Description
from mmunified.deploy.export.formats import Arrays, Session, files_of, runtime
from mmunified.errors import UserError

PACKAGES = ("onnx", "tensorrt")
MAX_BATCH, MAX_SIDE = 8, 4096


def _shapes(name: str, description: Description) -> list[tuple[int, ...]]:
    """An input's smallest, usual and largest shape."""
    longest = description.tokeniser.get("max_tokens", 0)
    known: dict[str, list[tuple[int, ...]]] = {
        "images": [(1, 16, 16, 3), (1, 480, 640, 3), (MAX_BATCH, MAX_SIDE, MAX_SIDE, 3)],
        "proposals": [(1, 1, 4), (1, 400, 4), (MAX_BATCH, 2000, 4)],
        "score": [(1,)] * 3,
    }
    return known.get(name, [(1, 2), (1, min(32, longest)), (MAX_BATCH, longest)])


def _record(engine: bytes) -> Path:
    return user_state_path("mmunified") / "engines" / hashlib.sha256(engine).hexdigest()


def convert(onnx: Path, path: Path, description: Description) -> None:
    trt = runtime("tensorrt", "tensorrt")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(onnx)):
        raise UserError(f"TensorRT cannot read the graph: {parser.get_error(0)}. Use --format onnx")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.clear_flag(trt.BuilderFlag.TF32)
    for name in description.inputs:
        profile.set_shape(name, *_shapes(name, description))
    config.add_optimization_profile(profile)
    built = builder.build_serialized_network(network, config)
    if built is None:
        raise UserError("TensorRT cannot build an engine, as its log says. Use --format onnx")
    path.write_bytes(engine := bytes(built))
    files_of(path)[1].write_text(description.to_json(), "utf-8")
    record = _record(engine)
    record.parent.mkdir(parents=True, exist_ok=True)
    record.touch()


def described(path: Path) -> str | None:
    return files_of(path)[1].read_text("utf-8-sig")


def start(path: Path, on_gpu: bool) -> Session:
    content = path.read_bytes()
    if not _record(content).is_file():
        raise UserError(
            f"{path} was built elsewhere, and an engine is code: export its checkpoint here"
        )
    if not on_gpu:
        raise UserError(f"{path} needs a GPU: export the checkpoint with --format onnx")
    trt = runtime("tensorrt", "tensorrt")
    loader = trt.Runtime(trt.Logger(trt.Logger.ERROR))
    engine = loader.deserialize_cuda_engine(content)
    if engine is None:
        raise UserError(f"{path} is for another GPU or TensorRT: export its checkpoint again")
    return Session(_Engine(trt, loader, engine), "cuda")


class _Engine:
    """Runs on PyTorch's memory and stream."""

    def __init__(self, trt: Any, loader: Any, engine: Any) -> None:
        self._owners = loader, engine  # They must outlive the context.
        self.context, self.stream = engine.create_execution_context(), torch.cuda.Stream()
        self.output_types = {
            name: trt.nptype(engine.get_tensor_dtype(name))
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
            if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT
        }

    def __call__(self, inputs: Arrays) -> Arrays:
        for name, array in inputs.items():
            if not self.context.set_input_shape(name, array.shape):
                raise UserError(
                    f"This engine cannot take {name} of shape {array.shape}: use sides of 16 to "
                    f"{MAX_SIDE} pixels, or --tile"
                )
        outputs = {
            name: np.empty(tuple(self.context.get_tensor_shape(name)), kind)
            for name, kind in self.output_types.items()
        }
        with torch.cuda.stream(self.stream):
            tensors = {name: torch.from_numpy(x).cuda() for name, x in (inputs | outputs).items()}
            for name, tensor in tensors.items():
                self.context.set_tensor_address(name, tensor.data_ptr())
            if not self.context.execute_async_v3(self.stream.cuda_stream):
                raise RuntimeError("TensorRT could not run the engine")
            return {name: tensors[name].cpu().numpy() for name in outputs}
