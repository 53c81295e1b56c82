"""A checkpoint as a whole model: its config, classes and weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from mmunified.deploy.results import encode_masks_in_turn
from mmunified.engine.checkpoint_hook import FORMAT_KEY, FORMAT_VERSION, trained_on
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.safe_config import parse_config

# Some parts build layers and then discard them: timm's classifiers, and those that SVD replaced.
_SPARE_PARAMETERS, _BUILT_FOR_EACH_STORED = 2**30, 16
KEPT_SETTINGS = ("model", "test_dataloader", "test_evaluator")
_PARAMETER_OVERHEAD = 2**12  # A small layer costs its Python objects.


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
        cfg = parse_config(meta["cfg"], only=KEPT_SETTINGS)
        if _would_fetch_bert(cfg.get("model", {})):
            raise UserError(f"{path} does not hold its BERT's settings: train with UniTTaskHook")
        weights = checkpoint["state_dict"]
        return cls(Path(path), cfg, tuple(classes), weights, trained_on(checkpoint), meta)

    def dataset_meta(self, task: str) -> dict:
        """Of the training data. A UniT keeps each task's apart."""
        meta = self.meta.get("dataset_meta", {})
        return meta["tasks"].get(task, {}) if "tasks" in meta else meta

    @contextmanager
    def limiting_layers(self) -> Iterator[None]:
        """Stops the building of a model far larger than the weights, before its memory is used."""
        stored = sum(one.numel() for one in self.state_dict.values() if isinstance(one, Tensor))
        room = _SPARE_PARAMETERS + _BUILT_FOR_EACH_STORED * stored

        def count(module: nn.Module, name: str, parameter: Tensor) -> None:
            nonlocal room
            room -= parameter.numel() + _PARAMETER_OVERHEAD
            if room < 0:
                raise UserError(
                    f"The config in {self.path} is of a far larger model: do not use it"
                )

        with register_module_parameter_registration_hook(count):
            yield

    def build(self) -> nn.Module:
        """The model with its weights, on the CPU, in evaluation mode. Masks are run lengths."""
        with DefaultScope.overwrite_default_scope("mmdet"), self.limiting_layers():
            model = revert_sync_batchnorm(MODELS.build(self.cfg.model))
        try:
            model.load_state_dict(self.state_dict)
        except RuntimeError as error:
            raise UserError(f"The weights in {self.path} do not fit its config: {error}") from error
        encode_masks_in_turn(model)
        return model.eval()


def _would_fetch_bert(model: dict) -> bool:
    reads_text = any(task.get("texts") for task in model.get("tasks", {}).values())
    return reads_text and not (model.get("text_encoder") or {}).get("architecture")
