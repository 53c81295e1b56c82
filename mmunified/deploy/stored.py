"""A checkpoint as a whole model: its config, classes and weights."""

from dataclasses import dataclass
from pathlib import Path

from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from torch import Tensor, nn

from mmunified.engine.checkpoint_hook import FORMAT_KEY, FORMAT_VERSION, trained_on
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.safe_config import parse_config


@dataclass(frozen=True)
class StoredModel:
    """What testing and predicting need of a checkpoint. Reading one runs no code from it."""

    path: Path
    cfg: Config
    classes: tuple[str, ...]
    state_dict: dict[str, Tensor]
    trained_on: set[int]
    meta: dict

    @classmethod
    def read(cls, path: str | Path) -> "StoredModel":
        checkpoint = read_checkpoint(path)
        meta = checkpoint.get("meta", {})
        if meta.get(FORMAT_KEY, FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer mmunified: upgrade to read it")
        classes = meta.get("dataset_meta", {}).get("classes")
        if "cfg" not in meta or "state_dict" not in checkpoint or classes is None:
            raise UserError(
                f"{path} does not hold its config and class names. For an official YOLOR file, "
                "run `mmunified convert` first"
            )
        cfg = parse_config(meta["cfg"], only=("model", "test_dataloader", "test_evaluator"))
        weights = checkpoint["state_dict"]
        return cls(Path(path), cfg, tuple(classes), weights, trained_on(checkpoint), meta)

    def dataset_meta(self, task: str) -> dict:
        """Of the training data. A UniT keeps each task's apart."""
        meta = self.meta.get("dataset_meta", {})
        return meta["tasks"].get(task, {}) if "tasks" in meta else meta

    def build(self) -> nn.Module:
        """The model with its weights, on the CPU, in evaluation mode."""
        with DefaultScope.overwrite_default_scope("mmdet"):
            model = revert_sync_batchnorm(MODELS.build(self.cfg.model))
        try:
            model.load_state_dict(self.state_dict)
        except RuntimeError as error:
            raise UserError(f"The weights in {self.path} do not fit its config: {error}") from error
        return model.eval()
