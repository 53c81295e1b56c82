"""Any timm model as a feature pyramid."""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.utils import OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmunified.errors import UserError, naming_failed_download

FROM_HUB = {"type": "Pretrained"}  # an ``init_cfg`` that names no file


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Maps RGB images in [0, 1] to the features of halving size, finest first.

    It applies the model's own input normalisation. Maps of another stride, such as a vision
    transformer's, are resampled.

    Args:
        model_name: A timm name, such as "resnet18.a1_in1k".
        init_cfg: ``dict(type="Pretrained")`` downloads the model's weights when training starts.
            Building the model, and so loading a checkpoint, downloads nothing.
        num_levels: How many of the model's last maps to return.
        finest_stride: The stride of the first of them.
        frozen_stages: As in mmdet's ResNet: all up to the model's map of this index is frozen.
        options: For ``timm.create_model``, such as ``dynamic_img_size=True``.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        model_name: str,
        num_levels: int = 3,
        finest_stride: int = 8,
        frozen_stages: int = -1,
        init_cfg: OptMultiConfig = None,
        **options: Any,
    ) -> None:
        import timm  # A second of start-up that only its users should pay.

        self.from_hub = init_cfg == FROM_HUB
        super().__init__(None if self.from_hub else init_cfg)
        if not timm.is_model(model_name):
            raise UserError(f"timm has no model {model_name!r}: see timm.list_models()")
        self.model_name, self.finest_stride = model_name, finest_stride
        self.frozen_stages = frozen_stages
        self.options = {
            "features_only": True,
            "out_indices": list(range(-num_levels, 0)),
            **options,
        }
        model: Any = timm.create_model(model_name, pretrained=False, **self.options)
        self.model, self.out_channels = model, tuple(model.feature_info.channels())
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(model.pretrained_cfg[name])[:, None, None])
        for module in self._frozen():
            module.requires_grad_(False)

    def _frozen(self) -> list[nn.Module]:
        if self.frozen_stages < 0:
            return []
        last = self.model.feature_info.info[self.frozen_stages]["module"]
        # timm may have flattened the model, which turns the dots in a name into underscores.
        leaves = [
            (f"{name}.".replace(".", "_"), module)
            for name, module in self.model.named_modules()
            if not any(module.children())
        ]
        inside = [name.startswith(f"{last}.".replace(".", "_")) for name, _ in leaves]
        return [module for _, module in leaves[: len(inside) - inside[::-1].index(True)]]

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for module in self._frozen():
            module.eval()
        return self

    def init_weights(self) -> None:
        import timm

        if self.from_hub:
            with naming_failed_download(self.model_name):
                pretrained = timm.create_model(self.model_name, pretrained=True, **self.options)
            self.model.load_state_dict(pretrained.state_dict())
        elif self.init_cfg:
            super().init_weights()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = []
        maps = self.model((images - self.mean) / self.std)
        for level, x in enumerate(maps):
            if getattr(self.model, "output_fmt", None) == "NHWC":
                x = x.permute(0, 3, 1, 2)
            stride = self.finest_stride * 2**level
            size = tuple((side + stride - 1) // stride for side in images.shape[-2:])
            outputs.append(x if x.shape[-2:] == size else F.interpolate(x, size, mode="bilinear"))
        return tuple(outputs)
