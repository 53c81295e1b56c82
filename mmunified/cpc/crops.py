"""The images that a detector's backbone is pretrained on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from mmengine.runner import Runner

from mmunified.cpc.datasets import ResizedImages, image_paths, sets_with_images
from mmunified.cpc.folder import fingerprints, read_images
from mmunified.data.findings import Findings
from mmunified.errors import UserError


def pretraining_images(runner: Runner, folders: Sequence[str]) -> dict[int, Path]:
    """By fingerprint, the training images and those of ``folders``, but none that is evaluated."""
    findings = Findings()
    training = fingerprints(image_paths(runner.train_dataloader.dataset), findings)
    images = {key: path for path, key in training.items()}
    for folder in map(read_images, folders):
        images |= {one.fingerprint: one.path for one in folder.trainable}
        findings.tally |= {k: v for k, v in folder.findings.tally.items() if k[0] == "dropped"}
    evaluated = set(fingerprints(_evaluated_paths(runner, bool(folders)), Findings()).values())
    if training and evaluated.issuperset(training.values()):
        findings.add("suspicious", "validation uses the training images", next(iter(training)))
        evaluated = evaluated.difference(training.values())
    for line in findings.lines():
        runner.logger.warning(f"CPC pretraining: {line}")
    if not images:
        raise UserError(
            "CPCPretrainHook finds no training images: give it a folder as `unlabelled`"
        )
    return {key: images[key] for key in sorted(images.keys() - evaluated)}


def _evaluated_paths(runner: Runner, with_test: bool) -> list[Path]:
    paths = image_paths(runner.val_dataloader.dataset) if runner.val_loop else []
    with suppress(FileNotFoundError):  # Configs often name a test set that is not there.
        if with_test and runner.test_loop:
            paths += image_paths(runner.test_dataloader.dataset)
    return list(dict.fromkeys(paths))


def input_shape(runner: Runner) -> tuple[int, int]:
    """The short and long side of an image as the detector gets it."""
    sets = sets_with_images(runner.val_dataloader.dataset) if runner.val_loop else []
    sets += sets_with_images(runner.train_dataloader.dataset)
    if not sets:
        raise UserError("CPCPretrainHook finds no image in the data sets: remove the hook")
    short, long = sorted(sets[0][0]["inputs"].shape[-2:])
    return short, long


def default_grid(short_side: int, patch: int | None = None, **given: int) -> dict[str, int]:
    """4×4 patches, each about a quarter of the image, and a multiple of the usual stride."""
    patch = patch or 32 * int(np.clip(round(short_side / 128), 1, 3))
    return {"span": patch + 3 * given.get("stride", -(-patch // 2)), "patch": patch, **given}


@dataclass
class RandomCrops:
    """A step's batch on this rank: crops of different images, while there are enough.

    Attributes:
        side: Of the square crops. With None they are as large as the batch's images allow.
    """

    images: ResizedImages
    side: int | None
    batch_size: int
    seed: int
    rank: int
    ranks: int

    def __call__(self, step: int) -> dict:
        random = np.random.default_rng([self.seed, step])
        count = self.batch_size * self.ranks
        chosen = random.choice(len(self.images), min(count, len(self.images)), replace=False)
        mine = slice(self.rank, None, self.ranks)
        indices, places = np.resize(chosen, count)[mine].tolist(), random.random((count, 2))[mine]
        images = [self.images[index] for index in indices]
        shapes = np.array([image.shape[1:] for image in images])
        height, width = (self.side, self.side) if self.side else shapes.min(0)
        corners = (places * (shapes - (height, width) + 1)).astype(int)
        crops = [
            image[:, top : top + height, left : left + width]
            for image, (top, left) in zip(images, corners, strict=True)
        ]
        return {"inputs": torch.stack(crops), "paths": self.images.paths[indices].tolist()}
