"""Batches that are quick to take from a loader's worker.

PyTorch sends each tensor as shared memory of its own, and fetching one takes the training process
half a millisecond. A sample of mmdet's has five, of which only the image is large.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.registry import FUNCTIONS
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info


class _AsArrays(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is Tensor and value.dtype in (torch.float32, torch.int64)
        return (torch.tensor, (value.numpy(),)) if is_plain else NotImplemented


class _Parcel:
    """Is unpickled as its contents."""

    def __init__(self, contents: Any) -> None:
        self._pickled = io.BytesIO()
        _AsArrays(self._pickled).dump(contents)

    def __reduce__(self) -> tuple:
        return pickle.loads, (self._pickled.getvalue(),)


@FUNCTIONS.register_module()
def quick_collate(samples: Sequence[dict]) -> dict:
    """``pseudo_collate``, but a worker sends the annotations in one piece."""
    batch = pseudo_collate(samples)
    if get_worker_info() and "data_samples" in batch:
        batch["data_samples"] = _Parcel(batch["data_samples"])
    return batch


@FUNCTIONS.register_module()
def stacking_collate(samples: Sequence[dict]) -> dict:
    """The same, and images of one size are stacked, and so are also normalised together.

    It is not for UniT, whose samples may share an image or have none.
    """
    batch = quick_collate(samples)
    if len({image.shape for image in batch["inputs"]}) == 1:
        batch["inputs"] = default_collate(batch["inputs"])
    return batch
