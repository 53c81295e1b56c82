"""The CPC model."""

from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import OptSampleList, SampleList
from mmdet.utils import ConfigType, OptConfigType, OptMultiConfig
from mmengine.model import BaseModel, revert_sync_batchnorm
from torch import Tensor, nn

from mmunified.cpc.augment import build_augmentation
from mmunified.cpc.batch_norm import ReferenceStatistics, learning_norms
from mmunified.cpc.grid import PatchGrid
from mmunified.cpc.head import CPCHead, spread
from mmunified.errors import UserError, check_choice

_REFERENCE_PATCHES = 32


def last_map(maps: Any) -> Tensor:
    """Most backbones return several feature maps, and some return one."""
    return maps if isinstance(maps, Tensor) else maps[-1]


@MODELS.register_module()
class CPC(BaseModel):
    """Contrastive predictive coding (Hénaff et al., 2020) of any backbone's last feature map.

    The loss is computed on patches. A prediction is the mean of the whole image's feature map,
    as ``pred_embedding``; ``mode="tensor"`` returns the same, (B, D).

    Args:
        backbone: The encoder, or its config.
        grid: The settings of ``PatchGrid``.
        augment: A ``recipe`` ("v1", "v2" or "none"), and changes to its ``PatchAugmentation``.
        head: The settings of ``CPCHead``.
        probe_cfg: The settings of ``FewLabelRecipe`` that suit this encoder.
        data_preprocessor: Normalises BGR images as the backbone expects them.
    """

    reference: Tensor
    primed: Tensor

    def __init__(
        self,
        backbone: ConfigType | nn.Module,
        grid: ConfigType,
        augment: OptConfigType = None,
        head: OptConfigType = None,
        probe_cfg: OptConfigType = None,
        data_preprocessor: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(data_preprocessor, init_cfg)
        built = backbone if isinstance(backbone, nn.Module) else MODELS.build(backbone)
        self.backbone = revert_sync_batchnorm(built)
        self.grid, self.augment = PatchGrid(**grid), build_augmentation(**(augment or {}))
        self.probe_cfg = probe_cfg or {}
        self.width = self._measure_width()
        self.head = CPCHead(self.width, self.grid.cells, self.grid.offsets, **(head or {}))
        if any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in self.backbone.modules()):
            shape = _REFERENCE_PATCHES, 3, self.grid.patch, self.grid.patch
            self.register_buffer("reference", torch.randint(256, shape, dtype=torch.uint8))
            self.register_buffer("primed", torch.tensor(False))
        for module in self.modules():
            if type(module) is nn.Conv2d:  # Weight standardisation needs the usual layout.
                module.to(memory_format=torch.channels_last)
            # Recomputing would use batch statistics, and DDP could not find unused parameters.
            if getattr(module, "with_cp", False):
                module.with_cp = False

    @torch.no_grad()
    def _measure_width(self) -> int:
        side, device = 2 * self.grid.patch, next(self.backbone.parameters()).device
        self.backbone.eval()
        _, width, rows, _ = self.extract_feat(torch.zeros(1, 3, side, side, device=device)).shape
        self.backbone.train()
        if rows < 2:  # Its last stage would see mostly padding.
            raise UserError(
                f"A patch of {self.grid.patch} pixels is smaller than the backbone's stride: raise "
                "--size or grid.patch, or end the backbone at an earlier stage"
            )
        return width

    def extract_feat(self, images: Tensor) -> Tensor:
        """The last feature map, (B, D, h, w)."""
        return last_map(self.backbone(images.contiguous(memory_format=torch.channels_last)))

    def embed(self, images: Tensor) -> Tensor:
        return self.extract_feat(images).mean((2, 3))

    def to_pixels(self, inputs: Tensor) -> Tensor:
        """The preprocessor's output as RGB in [0, 1]."""
        mean, std, is_rgb = self._normalisation()
        pixels = ((inputs * std + mean) / 255).clamp_(0, 1)
        return pixels if is_rgb else pixels.flip(1)

    def from_pixels(self, pixels: Tensor) -> Tensor:
        mean, std, is_rgb = self._normalisation()
        return (pixels if is_rgb else pixels.flip(1)) * (255 / std) - mean / std

    def _normalisation(self) -> tuple[Any, Any, bool]:
        source = self.data_preprocessor
        defaults = ("mean", 0), ("std", 1), ("_channel_conversion", False)
        return tuple(getattr(source, *pair) for pair in defaults)  # type: ignore[return-value]

    def encode(self, patches: Tensor) -> Tensor:
        """(B·G², 3, P, P) pixels to (B, D, G, G) latents, none of which sees another's patch."""
        if learning_norms(self.backbone):
            with_reference = self.from_pixels(torch.cat([patches, self.reference / 255]))
            with ReferenceStatistics(_REFERENCE_PATCHES):
                latents = self.embed(with_reference)[: len(patches)]
        else:
            latents = self.embed(self.from_pixels(patches))
        return latents.view(-1, self.grid.cells, self.grid.cells, self.width).permute(0, 3, 1, 2)

    def loss(self, inputs: Tensor) -> dict[str, Tensor]:
        has_reference = hasattr(self, "reference")
        if has_reference and not self.primed:  # Noise's statistics would blow real patches up.
            self._remember(self._draw_patches(inputs))
        patches = self._draw_patches(inputs)
        losses = self.patch_losses(patches)
        if has_reference:
            self._remember(patches)
        return losses

    def steady_part(self) -> tuple[str, list[nn.Module]]:
        """For ``ReplayedStepsHook``."""
        return "patch_losses", [self.backbone, self.head]

    def patch_losses(self, patches: Tensor) -> dict[str, Tensor]:
        latents = self.encode(patches)
        return self.head.loss(latents) | {"spread": spread(latents.movedim(1, -1).flatten(0, 2))}

    def _draw_patches(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return self.augment(self.grid.cut(self.to_pixels(inputs), randomly=True))

    def _remember(self, patches: Tensor) -> None:
        chosen = torch.linspace(0, len(patches) - 1, _REFERENCE_PATCHES).long()
        self.reference.copy_(patches[chosen].mul_(255).round_())
        self.primed.fill_(True)

    def predict(self, inputs: Tensor, samples: SampleList) -> SampleList:
        for sample, embedding in zip(samples, self.embed(inputs).float(), strict=True):
            sample.pred_embedding = embedding
        return samples

    def val_step(self, data: dict) -> SampleList:
        """The predictions, with each image's part of InfoNCE on its plain central patches."""
        data = self.data_preprocessor(data, False)
        samples = self.predict(data["inputs"], data["data_samples"])
        predictions, targets = self.head(self.encode(self.grid.cut(self.to_pixels(data["inputs"]))))
        for index, sample in enumerate(samples):
            sample.infonce = predictions[:, index], targets[:, index], self.head.positives
        return samples

    def forward(
        self, inputs: Tensor, data_samples: OptSampleList = None, mode: str = "tensor"
    ) -> Any:
        check_choice("mode", mode, ("loss", "predict", "tensor"))
        if mode == "predict":
            return self.predict(inputs, data_samples)
        return self.loss(inputs) if mode == "loss" else self.embed(inputs)


@MODELS.register_module("DetectorBackbone")
def detector_backbone(detector: ConfigType) -> nn.Module:
    """The backbone of a detector, with whatever settings the detector hands down to it."""
    return MODELS.build(detector).backbone
