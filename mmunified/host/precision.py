"""Mixed precision on any device. MMEngine's ``AmpOptimWrapper`` refuses a CPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPERS
from mmengine.model import BaseModel
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from torch import Tensor, nn

from mmunified.errors import check_choice
from mmunified.host.half_precision import guard
from mmunified.host.memory import keep_freed_memory

GradScaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)  # moved in PyTorch 2.3


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware computes in it, else float32: emulating it is slower."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        # Older PyTorch cannot tell.
        native = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


class MixedPrecisionModel(BaseModel):
    """A model that validates and predicts in its ``test_dtype``, whichever tool calls it.

    It must keep its own box arithmetic in float32.
    """

    test_dtype = "auto"

    def test_setting(self) -> tuple[torch.device, torch.dtype]:
        check_choice("test_dtype", self.test_dtype, ("auto", "bfloat16", "float32"))
        device, name = next(self.parameters()).device, self.test_dtype
        return device, fastest_dtype(device) if name == "auto" else getattr(torch, name)

    def val_step(self, data: Any) -> list:
        with autocast(*self.test_setting()):
            return super().val_step(data)

    def test_step(self, data: Any) -> list:
        with autocast(*self.test_setting()):
            return super().test_step(data)


@OPTIM_WRAPPERS.register_module()
class MixedPrecisionOptimWrapper(AmpOptimWrapper):
    """Mixed precision where it pays, and gradient accumulation that a schedule can change.

    Args:
        dtype: Of the forward pass: "auto" (``fastest_dtype``), "bfloat16", "float32" or, on a GPU,
            "float16" with loss scaling.
        loss_scale: As for ``AmpOptimWrapper``; only float16 uses it.
    """

    def __init__(self, dtype: str = "auto", loss_scale: Any = "dynamic", **settings: Any) -> None:
        self.device = settings["optimizer"].param_groups[0]["params"][0].device
        on_gpu = ("float16",) if self.device.type == "cuda" else ()
        check_choice("dtype", dtype, ("auto", "bfloat16", "float32", *on_gpu))
        if dtype == "float16":
            super().__init__(loss_scale, dtype, **settings)
        else:
            OptimWrapper.__init__(self, **settings)
            self.loss_scaler = GradScaler(enabled=False)
            self._scale_update_param = None
        self.cast_dtype = fastest_dtype(self.device) if dtype == "auto" else getattr(torch, dtype)
        self._gain: float | None = None
        keep_freed_memory()  # before loader workers are forked, which gain too
        self._needs_guard = self.cast_dtype != torch.float32

    def sum_gradients(self, steps: int, gain: float) -> None:
        """From now on, sums the gradients of ``gain`` times the loss over ``steps`` steps."""
        self._accumulative_counts, self._gain = steps, gain

    def scale_loss(self, loss: Tensor) -> Tensor:
        return super().scale_loss(loss) if self._gain is None else loss * self._gain

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        if self._needs_guard:
            guard(model)
            self._needs_guard = False
        with OptimWrapper.optim_context(self, model), autocast(self.device, self.cast_dtype):
            yield
