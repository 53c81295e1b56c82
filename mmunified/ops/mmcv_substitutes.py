"""Serves as `mmcv._ext` where no compiled one exists, with the signatures of mmcv's kernels.

As there, results are written into the tensors passed. mmcv imports this file in the middle of its
own import, so it must not import mmunified at the top.
"""

from collections.abc import Callable
from typing import NoReturn

import torch
import torchvision
from torch import Tensor
from torch.nn.functional import logsigmoid

_AVERAGE_POOLING = 1


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Indices of the kept (x1, y1, x2, y2) boxes, best first. A width is x2 - x1 + offset."""
    boxes = boxes.float()
    if offset:
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.float(), iou_threshold)


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE_POOLING:
        _refuse("roi_align with pool_mode='max'")
    dtype = _at_least_float32(features)
    size = (aligned_height, aligned_width)
    output.copy_(
        torch.ops.torchvision.roi_align(
            features.to(dtype), rois.to(dtype), spatial_scale, *size, sampling_ratio, aligned
        )
    )


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    dtype = _at_least_float32(grad_output)
    sizes = (aligned_height, aligned_width, *grad_input.shape)
    grad_input.copy_(
        torch.ops.torchvision._roi_align_backward(
            grad_output.to(dtype), rois.to(dtype), spatial_scale, *sizes, sampling_ratio, aligned
        )
    )


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """The loss of each of (N, C) logits. Of the (N,) labels, C stands for the background."""
    output.copy_(_focal_loss(logits, labels, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        loss = _focal_loss(logits, labels, weight, gamma, alpha).sum()
    grad_input.copy_(torch.autograd.grad(loss, logits)[0])


def _focal_loss(
    logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    positive = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    margin = torch.where(positive, logits, -logits).to(_at_least_float32(logits))
    # The power is taken in log space: for gamma < 1, pow has no finite gradient at 0.
    loss = -(gamma * logsigmoid(-margin)).exp() * logsigmoid(margin)
    loss = torch.where(positive, alpha * loss, (1 - alpha) * loss)
    return loss * weight[labels, None] if weight.numel() else loss


def _at_least_float32(tensor: Tensor) -> torch.dtype:
    """Half precision cannot hold box coordinates, and torchvision has no bfloat16 kernels."""
    return torch.promote_types(tensor.dtype, torch.float32)


def get_compiler_version() -> str:
    """mmcv's `collect_env`, and so every report of the environment, asks for this and the next."""
    return "not available"


def get_compiling_cuda_version() -> str:
    return "not available"


def _refuse(op: str) -> NoReturn:
    from mmunified.errors import UserError

    raise UserError(
        f"This model needs mmcv's compiled op {op}, and only NMS, RoIAlign and sigmoid focal loss "
        "have substitutes. Run `mmunified build-ops` once to compile mmcv's ops."
    )


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """mmcv asserts at import that every op exists, so the others may fail only when called."""
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *args, **kwargs: _refuse(name)
