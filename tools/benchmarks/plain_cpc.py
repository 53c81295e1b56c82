"""CPC as one would first write it: torchvision on each patch, and loops in the loss."""

import random

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.transforms.v2 as T
import torchvision.transforms.v2.functional as TF
from mmdet.registry import DATA_SAMPLERS, DATASETS
from mmengine.config import Config
from PIL import Image
from torch import Tensor

from mmunified.cpc import CPC
from mmunified.cpc.head import TURNS
from mmunified.workflows.pretraining import image_size


def _augmentation(side: int) -> T.Compose:
    """CPC v2's recipe for one PIL patch."""
    grey = dict(interpolation=T.InterpolationMode.BILINEAR, fill=128)
    choices = [
        T.RandomAffine(0, shear=(-17, 17, 0, 0), **grey),
        T.RandomAffine(0, shear=(0, 0, -17, 17), **grey),
        T.RandomAffine(0, translate=(1 / 3, 0), **grey),
        T.RandomAffine(0, translate=(0, 1 / 3), **grey),
        T.RandomRotation(30, **grey),
        T.RandomErasing(1, scale=(0, 1 / 9), ratio=(1, 1), value=128),
        lambda patch: TF.solarize(patch, random.randrange(256)),
        lambda patch: TF.posterize(patch, random.randint(4, 8)),
        *(T.ColorJitter(**{name: 0.9}) for name in ("contrast", "saturation", "brightness")),
        lambda patch: TF.adjust_sharpness(patch, random.uniform(0.1, 1.9)),
        *(TF.autocontrast, TF.invert, TF.equalize),
    ]
    elastic = [
        T.ElasticTransform(side, side / 8, **grey),
        T.RandomAffine(0, shear=(-11, 11, -11, 11), **grey),
    ]

    def remap(patch: Image.Image) -> Image.Image:
        knots = np.pad(np.random.uniform(0.25, 1, (3, 4)).cumsum(1), ((0, 0), (1, 0)))
        curves = [np.interp(np.linspace(0, 4, 256), range(5), 255 * k / k[-1]) for k in knots]
        return patch.point(np.concatenate(curves).astype(int).tolist())

    return T.Compose(
        [
            T.RandomChoice(choices),
            T.RandomChoice(choices),
            T.RandomApply(elastic, 0.2),
            T.RandomApply([remap], 0.2),
            T.RandomApply([T.ColorJitter(0.125, 0.5, 0.5, 0.2)], 0.8),
            T.RandomGrayscale(0.25),
            T.PILToTensor(),
        ]
    )


class _Patches(torch.utils.data.Dataset):
    def __init__(self, paths: list[str], size: int, model: CPC) -> None:
        self.paths, self.grid = paths, model.grid
        self.crop = T.Compose([T.Resize((size, size)), T.RandomCrop(self.grid.span)])
        self.augment = _augmentation(self.grid.patch)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        image, side = self.crop(Image.open(self.paths[index]).convert("RGB")), self.grid.patch
        starts = [cell * self.grid.stride for cell in range(self.grid.cells)]
        patches = [image.crop((x, y, x + side, y + side)) for y in starts for x in starts]
        return torch.stack([self.augment(patch) for patch in patches]) / 255


def loss(model: CPC, patches: Tensor) -> Tensor:
    cells = model.grid.cells
    latents = model.backbone(model.from_pixels(patches))[-1].mean((2, 3))
    latents = latents.view(-1, cells, cells, model.width).permute(0, 3, 1, 2)
    numbers = torch.arange(len(patches), device=patches.device).view(-1, cells, cells)
    total = latents.new_zeros((), dtype=torch.float32)
    for name, part in model.head.directions.items():
        grid = TURNS[name](latents)
        context, targets = part.context(grid).movedim(1, -1), part.target(grid.movedim(1, -1))
        for offset, predictor in zip(part.offsets, part.predictors, strict=True):
            predictions = model.head.scale * predictor(context[:, :-offset])
            scores = predictions.flatten(0, 2) @ targets.flatten(0, 2).T
            total = total + F.cross_entropy(scores.float(), numbers[:, offset:].flatten())
    return total


def loader(cfg: Config, model: CPC) -> torch.utils.data.DataLoader:
    ours = cfg.train_dataloader
    paths = DATASETS.build(ours.dataset).images.paths.tolist()
    settings = {key: ours[key] for key in ("batch_size", "num_workers", "persistent_workers")}
    patches = _Patches(paths, image_size(cfg), model)
    order = DATA_SAMPLERS.build(ours.sampler, default_args=dict(dataset=patches, seed=0))
    return torch.utils.data.DataLoader(patches, sampler=order, drop_last=True, **settings)
