"""ONNX, which the other formats are made from, and ONNX Runtime."""

import inspect
import io
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch

from mmunified.deploy.export.description import KEY, Description
from mmunified.deploy.export.formats import Arrays, Session, files_of, runtime
from mmunified.deploy.export.graphs import Graph

PACKAGES = ("onnx", "onnxruntime")
OPSET = 17
LARGEST_WEIGHTS = 1_900_000_000  # bytes in the file itself, which protobuf limits to 2 GB
_FREE_AXES = {
    "images": {0: "batch", 1: "height", 2: "width"},
    "proposals": {0: "batch", 1: "proposals"},
    "score": {},
    **dict.fromkeys(("ids", "segments", "mask"), {0: "batch", 1: "tokens"}),
}


def write(graph: Graph, example: Arrays, path: Path, description: Description) -> None:
    """Large weights go to ``path`` with ".data" added, one at a time to spare memory."""
    onnx = runtime("onnx", "onnx")
    model = onnx.load_from_string(_traced(graph, example))
    state, inputs = graph.state_dict(), model.graph.input
    weights = {one.name: state[one.name] for one in inputs if one.name not in graph.inputs}
    del inputs[len(graph.inputs) :]
    is_large = sum(weight.nbytes for weight in weights.values()) > LARGEST_WEIGHTS
    for name, weight in weights.items():
        tensor = onnx.numpy_helper.from_array(weight.numpy(), name)
        if is_large and weight.dim() > 1:
            onnx.external_data_helper.set_external_data(tensor, files_of(path)[1].name)
            onnx.external_data_helper.save_external_data(tensor, str(path.parent))
            tensor.ClearField("raw_data")
        model.graph.initializer.append(tensor)
    onnx.helper.set_model_props(model, {KEY: description.to_json()})
    path.write_bytes(model.SerializeToString())
    if is_large:  # onnx lets only the owner read it.
        shutil.copymode(path, files_of(path)[1])


def _traced(graph: Graph, example: Arrays) -> bytes:
    """The graph with its weights as further inputs.

    PyTorch's tracer takes seconds, and works from PyTorch 2.1. It keeps whatever Python computed
    from the example's size, and warns even if that is harmless. The export's check tells.
    """
    file = io.BytesIO()
    axes = {name: _FREE_AXES[name] for name in graph.inputs}
    axes |= {name: {0: "batch"} for name in graph.outputs}
    has_two_exporters = "dynamo" in inspect.signature(torch.onnx.export).parameters
    exporter: dict[str, Any] = {"dynamo": False} if has_two_exporters else {}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            graph.eval(),
            tuple(torch.from_numpy(example[name]) for name in graph.inputs),
            file,  # type: ignore[arg-type]
            export_params=False,
            do_constant_folding=False,
            opset_version=OPSET,
            input_names=graph.inputs,
            output_names=graph.outputs,
            dynamic_axes=axes,
            **exporter,
        )
    return file.getvalue()


def described(path: Path) -> str | None:
    model = runtime("onnx", "onnx").load(str(path), "protobuf", load_external_data=False)
    return next((entry.value for entry in model.metadata_props if entry.key == KEY), None)


def start(path: Path, on_gpu: bool) -> Session:
    ort = runtime("onnxruntime", "onnx")
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that wait busily would slow the reading and drawing between two calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    on_gpu = on_gpu and "CUDAExecutionProvider" in ort.get_available_providers()
    providers = [("CUDAExecutionProvider", {"use_tf32": 0})] * on_gpu + ["CPUExecutionProvider"]
    session = ort.InferenceSession(str(path), options, providers)
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Arrays) -> Arrays:
        return dict(zip(names, session.run(names, inputs), strict=True))

    return Session(run, "cuda" if on_gpu else "cpu")
