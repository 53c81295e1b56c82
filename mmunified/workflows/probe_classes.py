"""An encoder on images that are sorted into a folder for each class."""

import copy
from collections.abc import Sequence
from dataclasses import fields
from typing import Any
from unittest.mock import patch

import torch
from mmdet.registry import MODELS
from mmengine.device import get_device
from mmengine.model import BaseModule
from mmengine.registry import DefaultScope
from torch import Tensor

from mmunified.cpc.batch_norm import recompute_statistics
from mmunified.cpc.datasets import ResizedImages
from mmunified.cpc.few_labels import FewLabelRecipe, apply, preprocessed, train_classifier
from mmunified.cpc.folder import ImageFolder, Picture
from mmunified.cpc.probes import knn_probe, linear_probe
from mmunified.data.files import fold
from mmunified.deploy.stored import StoredModel
from mmunified.engine.progress import say
from mmunified.engine.steps import seed_all
from mmunified.errors import UserError, check_choice, listing
from mmunified.workflows import settings
from mmunified.workflows.pretraining import began_from_weights, image_size

_STATISTICS_IMAGES = 512
_MAX_SIDE = 320  # A hook's encoder has its detector's size, at which a batch would fill memory.


class ClassificationTrial:
    """Learns from the folder's training images, and is scored on ``split``."""

    metric = "accuracy"

    def __init__(
        self,
        stored: StoredModel,
        folder: ImageFolder,
        split: str,
        steps: int | None,
        batch_size: int | None,
        cfg_options: dict | None,
    ) -> None:
        settings.merge_options(stored.cfg, cfg_options)
        given = {"steps": steps, "batch_size": batch_size}
        options = {**stored.cfg.model.get("probe_cfg", {}), **{k: v for k, v in given.items() if v}}
        for name in options:
            check_choice(
                "model.probe_cfg's key", name, [one.name for one in fields(FewLabelRecipe)]
            )
        self.recipe, self.cfg = FewLabelRecipe(**options), stored.cfg

        scored = [one for one in folder.split(split) if one.class_name]
        unseen = set(folder.trainable).difference(scored)
        known = sorted(one for one in unseen if one.class_name)
        classes = sorted({fold(str(one.class_name)) for one in known})
        if len(classes) < 2 or not scored:
            raise UserError(
                f"{folder.source} has no classes to learn and then score on {split}. Give a folder "
                "for each class, as in train/cat/1.jpg and test/cat/2.jpg, or detection data"
            )
        names = {str(one.class_name) for one in scored}
        if new := sorted(name for name in names if fold(name) not in classes):
            raise UserError(
                f"{split} has classes with no training images: {listing(new)}. Add some"
            )
        self.known, self.known_labels = self._load(known, classes)
        self.scored, self.scored_labels = self._load(scored, classes)
        self.labels = self.known_labels[:, None].tolist()
        seed_all(0)
        self.encoder = self._with_statistics(stored.build().to(get_device()).train())
        if began_from_weights(stored):
            say(
                "This encoder's pretraining began from loaded weights. The network beside it is "
                "random, so the gain is theirs as well as CPC's"
            )

    def _load(self, pictures: list[Picture], classes: list[str]) -> tuple[ResizedImages, Tensor]:
        numbers = {name: number for number, name in enumerate(classes)}
        labels = [numbers[fold(str(one.class_name))] for one in pictures]
        images = ResizedImages([one.path for one in pictures], min(image_size(self.cfg), _MAX_SIDE))
        return images, torch.tensor(labels, device=get_device())

    def _untrained(self, seed: int) -> Any:
        """The same network with random weights."""
        cfg = copy.deepcopy(self.cfg)
        settings.drop_pretrained(cfg)
        seed_all(seed)
        with DefaultScope.overwrite_default_scope("mmdet"):
            encoder = MODELS.build(cfg.model).to(get_device())
        with patch.object(BaseModule, "_dump_init_info"):  # which would log every tensor
            encoder.init_weights()
        for module in encoder.modules():
            module.training = True
        return self._with_statistics(encoder)

    def _with_statistics(self, encoder: Any) -> Any:
        """In evaluation mode, after its learning BatchNorm layers have measured these images."""
        some = torch.randperm(len(self.known))[:_STATISTICS_IMAGES].split(self.recipe.batch_size)
        batches = [batch.tolist() for batch in some if len(batch) > 1]
        recompute_statistics(encoder.backbone, preprocessed(encoder, self.known, batches))
        encoder.eval()
        return encoder

    def _accuracy(self, found: Tensor) -> float:
        return (found == self.scored_labels).double().mean().item()

    def probes(self, seed: int) -> dict[str, dict[str, float]]:
        """The accuracy of each probe on frozen embeddings, with all labels."""
        results: dict[str, dict[str, float]] = {"linear": {}, "knn": {}}
        for name, encoder in (("pretrained", self.encoder), ("untrained", self._untrained(seed))):
            bank, queries = (
                apply(encoder, encoder, images, self.recipe.batch_size)
                for images in (self.known, self.scored)
            )
            for kind, classify in (("linear", linear_probe), ("knn", knn_probe)):
                results[kind][name] = self._accuracy(classify(bank, self.known_labels, queries))
        return results

    def score(self, subset: Sequence[int], pretrained: bool, seed: int) -> dict[str, float]:
        encoder = self.encoder if pretrained else self._untrained(seed)
        classifier = train_classifier(
            encoder, self.known, self.known_labels, subset, self.recipe, pretrained, seed
        )
        logits = apply(classifier, encoder, self.scored, self.recipe.batch_size)
        return {self.metric: self._accuracy(logits.argmax(1))}
