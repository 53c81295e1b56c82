"""Builds the optimiser and its wrapper."""

from collections import defaultdict

import torch
from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper
from mmengine.utils import digit_version
from torch import nn

from mmunified.errors import UserError

_ROLES = ("weights", "biases", "scales")


def _role(name: str, parameter: nn.Parameter, undecayed: set[nn.Parameter]) -> str:
    if parameter in undecayed:
        return "scales"
    if name.endswith("bias"):
        return "biases"
    return "weights" if parameter.dim() > 1 else "scales"


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class GroupedOptimWrapperConstructor:
    """Three groups, named by ``role``: weights, which alone decay; biases; and scales.

    Scales are those of normalisation layers, and all parameters of a module that sets
    ``weight_decay = False``, as implicit knowledge does.

    Args:
        optim_wrapper_cfg: The wrapper's settings. mmdet's ``--amp`` overwrites their type with a
            wrapper that needs a GPU; that is read as float16 on a GPU and "auto" elsewhere.
        paramwise_cfg: ``custom_keys={"backbone": dict(lr_mult=0.1)}`` scales the rate of the
            parameters whose name contains a key.
    """

    def __init__(self, optim_wrapper_cfg: dict, paramwise_cfg: dict | None = None) -> None:
        self.settings = {"type": "MixedPrecisionOptimWrapper", **optim_wrapper_cfg}
        paramwise = dict(paramwise_cfg or {})
        keys = paramwise.pop("custom_keys", {})
        if paramwise or any(set(rule) != {"lr_mult"} for rule in keys.values()):
            raise UserError(
                "GroupedOptimWrapperConstructor's paramwise_cfg takes only custom_keys with "
                "lr_mult: for more, set constructor='DefaultOptimWrapperConstructor'"
            )
        self.rate_factors = {key: keys[key]["lr_mult"] for key in sorted(keys, key=len)[::-1]}

    def __call__(self, model: nn.Module) -> OptimWrapper:
        if is_model_wrapper(model):
            model = model.get_submodule("module")
        settings = dict(self.settings)
        optimizer = dict(settings.pop("optimizer"))
        device = next(model.parameters()).device.type
        if settings["type"] == "AmpOptimWrapper":
            settings["type"] = "MixedPrecisionOptimWrapper"
            settings["dtype"] = "float16" if device == "cuda" else "auto"
        has_fused = device == "cpu" and digit_version(torch.__version__) >= digit_version("2.4")
        if has_fused and optimizer["type"] in ("Adam", "AdamW", "MuonAdamW"):
            optimizer.setdefault("fused", True)
        optimizer["params"] = self._groups(model, optimizer["lr"])
        return OPTIM_WRAPPERS.build(
            settings, default_args={"optimizer": OPTIMIZERS.build(optimizer)}
        )

    def _groups(self, model: nn.Module, rate: float) -> list[dict]:
        undecayed = {
            parameter
            for module in model.modules()
            if getattr(module, "weight_decay", True) is False
            for parameter in module.parameters()
        }
        members = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                factor = next((f for key, f in self.rate_factors.items() if key in name), 1.0)
                members[_role(name, parameter, undecayed), factor].append(parameter)
        return [
            {"params": members[role, factor], "role": role, "lr": rate * factor}
            | ({} if role == "weights" else {"weight_decay": 0.0})
            for role, factor in sorted(members, key=lambda key: (_ROLES.index(key[0]), -key[1]))
        ]
