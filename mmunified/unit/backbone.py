"""UniT's ResNet."""

from typing import Any

from mmdet.models import ResNet
from mmdet.registry import MODELS

from mmunified.errors import UserError
from mmunified.unit.hub import hub_tensors

DETR_BACKBONE = "model.backbone.conv_encoder.model."
_HUB = "hf://"


@MODELS.register_module()
class UniTResNet(ResNet):
    """mmdet's ResNet, returning its last stage, with torchvision's form of dilation.

    Args:
        num_stages: 3 ends at stride 16, and 4 at 32.
        dilated: Keeps the last stage at the stride before it, and dilates all its blocks but the
            first.
        init_cfg: A ``Pretrained`` checkpoint may also be "hf://NAME", a timm ResNet or a DETR.
    """

    def __init__(
        self, depth: int, num_stages: int = 4, dilated: bool = False, **settings: Any
    ) -> None:
        strides, dilations = [1, 2, 2, 2][:num_stages], [1] * num_stages
        if dilated:
            strides[-1], dilations[-1] = 1, 2
        stages = {"strides": strides, "dilations": dilations, "out_indices": [num_stages - 1]}
        super().__init__(depth, num_stages=num_stages, **stages, **settings)
        first = getattr(self, self.res_layers[-1])[0]
        spatial = first.conv1 if depth < 50 else first.conv2
        spatial.dilation = spatial.padding = (1, 1)

    def init_weights(self) -> None:
        source = self.init_cfg.get("checkpoint", "") if isinstance(self.init_cfg, dict) else ""
        if not source.startswith(_HUB):
            return super().init_weights()
        tensors = hub_tensors(source.removeprefix(_HUB))
        tensors = {key.removeprefix(DETR_BACKBONE): value for key, value in tensors.items()}
        own = {key: value for key, value in self.state_dict().items() if value.dim()}
        if any(key not in tensors or tensors[key].shape != own[key].shape for key in own):
            raise UserError(f"{source} is no ResNet-{self.depth}: change model.backbone.init_cfg")
        self.load_state_dict({key: tensors[key] for key in own}, strict=False)
