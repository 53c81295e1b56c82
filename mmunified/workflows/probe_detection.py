"""An encoder as a detector's backbone."""

import io
import math
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path

from mmunified.data import read_data
from mmunified.deploy.stored import StoredModel
from mmunified.engine.coco_metric import headlines
from mmunified.host.runner import as_list
from mmunified.workflows import run_config, settings
from mmunified.workflows.evaluate import evaluate
from mmunified.workflows.pretraining import began_from_weights
from mmunified.workflows.train import train


class DetectionTrial:
    """Trains ``model`` as `mmunified train` does, for the same steps on any share of the images.

    The baseline's backbone starts as the encoder's pretraining did: at random, or as configured.
    """

    metric = "AP"

    def __init__(
        self,
        stored: StoredModel,
        data: str | Path,
        split: str,
        model: str | Path | None,
        steps: int | None,
        batch_size: int | None,
        cfg_options: dict | None,
    ) -> None:
        self.encoder, self.data, self.split = stored.path, data, split
        self.model = model or "yolor-tiny"
        self.labels = [sample.labels() for sample in read_data(data).split("train")]
        cfg, _ = run_config.new_config(self.model, data, None, None, False, batch_size, 0)
        self.batch_size = cfg.train_dataloader.batch_size
        self.steps = steps or cfg.train_cfg.get("max_epochs", 1) * self._epoch_steps(self.labels)
        self.options = dict(cfg_options or {})
        self.baseline_options = {}
        if not began_from_weights(stored):
            settings.unfreeze(cfg)
            backbone = {**cfg.model.backbone, "_delete_": True}
            if backbone.get("init_cfg"):
                backbone["init_cfg"] = None
            self.options = {"model.backbone": backbone, **self.options}
            self.baseline_options = {"load_from": None}
        if hooks := as_list(cfg.get("custom_hooks")):
            self.options["custom_hooks"] = [h for h in hooks if h["type"] != "CPCPretrainHook"]
        self.dataset_key, holder = "train_dataloader", cfg.train_dataloader
        while "dataset" in holder:
            self.dataset_key, holder = f"{self.dataset_key}.dataset", holder["dataset"]

    def _epoch_steps(self, images: Sequence) -> int:
        return math.ceil(len(images) / self.batch_size)

    def probes(self, seed: int) -> dict:
        """There are none: a box has no class of the whole image."""
        return {}

    def score(self, subset: Sequence[int], pretrained: bool, seed: int) -> dict[str, float]:
        options = self.options | ({} if pretrained else self.baseline_options)
        with tempfile.TemporaryDirectory() as out, redirect_stderr(io.StringIO()):
            run = train(
                self.model,
                self.data,
                out,
                epochs=math.ceil(self.steps / self._epoch_steps(subset)),
                weights=self.encoder if pretrained else None,
                batch_size=self.batch_size,
                seed=seed,
                cfg_options={**options, f"{self.dataset_key}.indices": list(subset)},
            )
            metrics = evaluate(run["checkpoint"], self.data, self.split)["metrics"]
        return headlines(metrics)
