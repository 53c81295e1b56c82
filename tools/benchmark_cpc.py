"""Times CPC's training step, loading included, beside a plain implementation, interleaved.

    python tools/benchmark_cpc.py [--model cpc-lite] [--data FOLDER] [--weights best.pth]

The plain one has the same network, optimiser and recipe. It augments each patch with torchvision,
and loops over directions and offsets. Uses a GPU if there is one.
"""

import argparse
import copy
import itertools
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.transforms.v2 as T
import torchvision.transforms.v2.functional as TF
from benchmark_step import compare
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from PIL import Image
from torch import Tensor

from mmunified.cpc import CPC
from mmunified.cpc.head import TURNS
from mmunified.data.synthetic import write_shapes
from mmunified.host.checkpoints import read_checkpoint
from mmunified.workflows.pretraining import image_size, use_images
from mmunified.workflows.zoo import load_config


def plain_augmentation(side: int) -> T.Compose:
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


class PlainPatches(torch.utils.data.Dataset):
    def __init__(self, paths: list[str], size: int, model: CPC) -> None:
        self.paths, self.grid = paths, model.grid
        self.crop = T.Compose([T.Resize((size, size)), T.RandomCrop(self.grid.span)])
        self.augment = plain_augmentation(self.grid.patch)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        image, side = self.crop(Image.open(self.paths[index]).convert("RGB")), self.grid.patch
        starts = [cell * self.grid.stride for cell in range(self.grid.cells)]
        patches = [image.crop((x, y, x + side, y + side)) for y in starts for x in starts]
        return torch.stack([self.augment(patch) for patch in patches]) / 255


def plain_loss(model: CPC, patches: Tensor) -> Tensor:
    cells = model.grid.cells
    latents = model.backbone(model.from_pixels(patches))[-1].mean((2, 3))
    latents = latents.view(-1, cells, cells, model.width).permute(0, 3, 1, 2)
    numbers = torch.arange(len(patches), device=patches.device).view(-1, cells, cells)
    loss = latents.new_zeros((), dtype=torch.float32)
    for name, part in model.head.directions.items():
        grid = TURNS[name](latents)
        context, targets = part.context(grid).movedim(1, -1), part.target(grid.movedim(1, -1))
        for offset, predictor in zip(part.offsets, part.predictors, strict=True):
            predictions = model.head.scale * predictor(context[:, :-offset])
            scores = predictions.flatten(0, 2) @ targets.flatten(0, 2).T
            loss = loss + F.cross_entropy(scores.float(), numbers[:, offset:].flatten())
    return loss


def endless(loader: torch.utils.data.DataLoader) -> Iterator:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def rows(cfg: Config, name: str, weights: Path | None, steps: int, rounds: int) -> Iterator[str]:
    cfg.optim_wrapper.optimizer.lr = 0.0
    cfg.train_dataloader.update(drop_last=True)
    cfg.train_dataloader.dataset.cache_megabytes = 0  # Both read every file.
    ours, loader = MODELS.build(cfg.model), Runner.build_dataloader(cfg.train_dataloader, seed=0)
    if weights:
        ours.load_state_dict(read_checkpoint(weights)["state_dict"])
    wrapper, batches = (
        build_optim_wrapper(ours.to(get_device()), cfg.optim_wrapper),
        endless(loader),
    )
    dataset = PlainPatches(loader.dataset.images.paths.tolist(), image_size(cfg), ours)
    size, workers = loader.batch_size, loader.num_workers
    settings = dict(drop_last=True, num_workers=workers, persistent_workers=workers > 0)
    plain_batches = endless(torch.utils.data.DataLoader(dataset, size, shuffle=True, **settings))
    precision = str(wrapper.cast_dtype).removeprefix("torch.")

    for dtype, layout in (("float32", "contiguous_format"), (precision, "channels_last")):
        plain = copy.deepcopy(ours).to(memory_format=getattr(torch, layout))
        plain_wrapper = build_optim_wrapper(plain, {**cfg.optim_wrapper, "dtype": dtype})

        def plain_steps(plain: CPC = plain, plain_wrapper=plain_wrapper) -> None:
            for patches in itertools.islice(plain_batches, steps):
                with plain_wrapper.optim_context(plain):
                    loss = plain_loss(plain, patches.flatten(0, 1).to(get_device()))
                plain_wrapper.update_params(loss)

        row = compare(
            f"{steps} {name} training steps of {size} images, loading included, {precision}",
            f"Plain, {dtype}" + (", channels last" if layout == "channels_last" else ""),
            plain_steps,
            lambda: [ours.train_step(next(batches), wrapper) for _ in range(steps)],
            rounds,
        )
        patches = next(plain_batches).flatten(0, 1).to(get_device())
        with plain_wrapper.optim_context(plain):
            theirs = plain_loss(plain, patches).item()
        with wrapper.optim_context(ours):
            mine = ours.head.loss(ours.encode(patches))["loss_infonce"].item()
        yield f"{row} {theirs:.3f} | {mine:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="cpc-lite")
    parser.add_argument("--data", type=Path, help="in place of generated images")
    parser.add_argument("--weights", type=Path, help="in place of seeded weights")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    init_default_scope("mmdet")
    MMLogger.get_instance("benchmark", log_level="ERROR")
    torch.manual_seed(0)
    cfg = load_config(arguments.model)
    cfg.train_dataloader.batch_size = arguments.batch_size or cfg.train_dataloader.batch_size
    print("| Work | Beside | Theirs, ms | Ours, ms | Ratio (range) | Their loss | Ours |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.data:
            counts = {"train": 4 * cfg.train_dataloader.batch_size, "val": 1}
            write_shapes(Path(folder), counts, size=max(64, image_size(cfg)))
        use_images(cfg, arguments.data or folder)
        for row in rows(cfg, arguments.model, arguments.weights, arguments.steps, arguments.rounds):
            print(row, flush=True)


if __name__ == "__main__":
    main()
