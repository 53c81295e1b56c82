"""The few-label protocol: a classifier on the encoder's feature map, frozen and then fine-tuned."""

import copy
import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmunified.cpc import operations as ops
from mmunified.cpc.augment import build_augmentation
from mmunified.cpc.datasets import ResizedImages
from mmunified.cpc.encoder import Stage, activation, build_stage
from mmunified.cpc.model import CPC
from mmunified.cpc.steps import load_batches, set_rate
from mmunified.engine import GroupedOptimWrapperConstructor
from mmunified.engine.steps import seed_all
from mmunified.errors import UserError


def balanced_subset(labels: Sequence[Collection[int]], share: float, seed: int) -> list[int]:
    """The indices of a share of the images, given each image's classes.

    The classes take turns to pick an image, and each picks at least once. With one seed, a larger
    share holds every smaller one.
    """
    order = random.Random(seed).sample(range(len(labels)), len(labels))
    queues = defaultdict(list)
    for index in order:
        for label in set(labels[index]):
            queues[label].append(index)
    waiting = [iter(queues[label]) for label in sorted(queues)]
    count = max(round(share * len(labels)), len(queues))
    chosen: dict[int, None] = {}
    while waiting and len(chosen) < count:
        queue = waiting.pop(0)
        if (pick := next((index for index in queue if index not in chosen), None)) is not None:
            chosen[pick] = None
            waiting.append(queue)
    return sorted(list(dict.fromkeys([*chosen, *order]))[:count])  # Background images come last.


@dataclass(frozen=True)
class FewLabelRecipe:
    """Both the pretrained and the random encoder follow it, each at its own rate.

    Attributes:
        blocks, bottleneck: Of the classifier, which is as wide as the encoder. 11 and 1024 make
            the paper's ResNet-33. With no bottleneck, a block is one 3×3 convolution.
        steps: By default 16 times the root of the number of labelled images.
        frozen_share: For this share of the steps, a pretrained encoder is frozen.
        learning_rate, encoder_rate: Muon's, for the classifier and for a pretrained encoder.
        scratch_rate: For both, with a random encoder.
        min_crop: The least share of a side that a random resized crop keeps.
        augment: As for ``CPC``, on whole images.
    """

    blocks: int = 1
    bottleneck: int | None = None
    dropout: float = 0.2
    steps: int | None = None
    batch_size: int = 64
    frozen_share: float = 0.3
    learning_rate: float = 0.005
    encoder_rate: float = 0.002
    scratch_rate: float = 0.01
    weight_decay: float = 0.1
    min_crop: float = 0.6
    augment: dict = field(default_factory=lambda: {"recipe": "v2", "auto_augment": 1, "flip": 0.5})


class Classifier(nn.Module):
    """A copy of the encoder under residual blocks, mean pooling, dropout and a linear layer."""

    def __init__(self, encoder: CPC, classes: int, recipe: FewLabelRecipe) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.encoder.backbone.requires_grad_(True)
        width = encoder.width
        self.head = nn.Sequential(
            build_stage(width, Stage(recipe.blocks, recipe.bottleneck, width, 1), "layer"),
            activation("layer", width),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(recipe.dropout),
            nn.Linear(width, classes),
        )
        self.head.to(next(encoder.parameters()).device).to(memory_format=torch.channels_last)

    def set_frozen(self, frozen: bool) -> None:
        """Not by ``train()``, in which a backbone may freeze stages of its own."""
        for module in self.encoder.modules():
            module.training = not frozen
        self.encoder.backbone.requires_grad_(not frozen)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.encoder.extract_feat(inputs))


def _stack(images: ResizedImages, batches: Sequence[Sequence[int]], step: int) -> Tensor:
    return torch.stack([images[index] for index in batches[step]])


def preprocessed(
    encoder: CPC, images: ResizedImages, batches: Sequence[Sequence[int]]
) -> Iterator[Tensor]:
    """Each batch of indices as the encoder's inputs."""
    workers = min(8, torch.get_num_threads()) if next(encoder.parameters()).is_cuda else 0
    for batch in load_batches(partial(_stack, images, batches), range(len(batches)), workers):
        yield encoder.data_preprocessor({"inputs": batch})["inputs"]


@torch.no_grad()
def apply(
    network: Callable[[Tensor], Tensor], encoder: CPC, images: ResizedImages, batch_size: int
) -> Tensor:
    """The network's outputs for all images."""
    batches = [some.tolist() for some in torch.arange(len(images)).split(batch_size)]
    return torch.cat([network(inputs) for inputs in preprocessed(encoder, images, batches)])


def train_classifier(
    encoder: CPC,
    images: ResizedImages,
    labels: Tensor,
    subset: Sequence[int],
    recipe: FewLabelRecipe,
    pretrained: bool,
    seed: int,
) -> Classifier:
    """Trains on the images of ``subset``, and returns the classifier in evaluation mode."""
    seed_all(seed)
    model = Classifier(encoder, int(labels.max()) + 1, recipe)
    rate = recipe.learning_rate if pretrained else recipe.scratch_rate
    factor = recipe.encoder_rate / rate if pretrained else 1.0
    wrapper = GroupedOptimWrapperConstructor(
        {"optimizer": {"type": "MuonAdamW", "lr": rate, "weight_decay": recipe.weight_decay}},
        {"custom_keys": {"encoder.": {"lr_mult": factor}}},
    )(model)
    steps = recipe.steps or round(16 * math.sqrt(len(subset)))
    augment, draws = build_augmentation(**recipe.augment), steps * recipe.batch_size
    epochs = np.tile(subset, (math.ceil(draws / len(subset)), 1))
    order = np.random.default_rng(seed).permuted(epochs, axis=1).ravel()
    batches = order[:draws].reshape(steps, -1).tolist()
    for step, inputs in enumerate(preprocessed(encoder, images, batches)):
        set_rate(wrapper, step, steps)
        model.set_frozen(pretrained and step < recipe.frozen_share * steps)
        x = encoder.to_pixels(inputs)
        x = ops.zoom(x, *(ops.uniform(x, low, 1, (2, 1, 1)) for low in (recipe.min_crop, -1)))
        inputs = encoder.from_pixels(augment(x))
        with wrapper.optim_context(model):
            loss = F.cross_entropy(
                model(inputs).float(), labels[batches[step]], label_smoothing=0.1
            )
        if not loss.isfinite():
            raise UserError(
                "The classifier's loss is not finite: lower the rates in model.probe_cfg"
            )
        wrapper.update_params(loss)
    return model.eval()
