"""Weights from the Hugging Face hub, or from a folder in its layout."""

from pathlib import Path

from torch import Tensor

from mmunified.errors import naming_failed_download


def hub_file(name: str, file: str) -> Path:
    """A file of the model with this name on the hub, or of the folder with this path."""
    if Path(name).is_dir():
        return Path(name, file)
    from huggingface_hub import hf_hub_download

    with naming_failed_download(name):
        return Path(hf_hub_download(name, file))


def hub_tensors(name: str) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    path = hub_file(name, "model.safetensors")
    with naming_failed_download(name):
        try:
            return load_file(path)
        except SafetensorError as error:
            raise OSError(f"{path} is damaged") from error
