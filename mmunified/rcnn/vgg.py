"""VGG-16 as Fast R-CNN uses it, and its ImageNet weights."""

from collections.abc import Sequence

from mmdet.registry import MODELS
from mmdet.utils import OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmunified.engine.timm_backbone import FROM_HUB
from mmunified.errors import naming_failed_download

_HUB_NAME = "timm/vgg16.tv_in1k"
_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # width and convolutions


def imagenet_weights() -> dict[str, Tensor]:
    """torchvision's VGG-16, for RGB images with ImageNet's mean and deviation, by timm's names."""
    from timm.models import load_state_dict_from_hf

    with naming_failed_download(_HUB_NAME):
        return load_state_dict_from_hf(_HUB_NAME)


@MODELS.register_module()
class VGG16(BaseModule):
    """The five convolutional stages. Pools round their size up, as Caffe's do, and pool5 is absent.

    Args:
        out_indices: The stages to return, from 0: (2, 3, 4) gives conv3_3, conv4_3 and conv5_3.
        frozen_stages: How many stages do not learn.
        init_cfg: ``dict(type="Pretrained")`` downloads ImageNet weights when training starts.
    """

    def __init__(
        self,
        out_indices: Sequence[int] = (4,),
        frozen_stages: int = 2,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        self.from_hub = init_cfg == FROM_HUB
        at_random = {"type": "Kaiming", "layer": "Conv2d"}
        super().__init__(init_cfg if init_cfg and not self.from_hub else at_random)
        self.out_indices, self.frozen_stages = tuple(out_indices), frozen_stages
        self.features = nn.Sequential()
        self.stage_ends, channels = [], 3
        for stage, (width, depth) in enumerate(_STAGES):
            if stage:
                self.features.append(nn.MaxPool2d(2, ceil_mode=True))
            for _ in range(depth):
                convolution = nn.Conv2d(channels, width, 3, padding=1)
                self.features.append(convolution.requires_grad_(stage >= frozen_stages))
                self.features.append(nn.ReLU(inplace=True))
                channels = width
            self.stage_ends.append(len(self.features) - 1)

    def init_weights(self) -> None:
        if self.from_hub:
            weights = imagenet_weights()
            self.load_state_dict({key: weights[key] for key in self.state_dict()})
        else:
            super().init_weights()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        wanted = {self.stage_ends[stage] for stage in self.out_indices}
        x, outputs = images, []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in wanted:
                outputs.append(x)
        return tuple(outputs)
