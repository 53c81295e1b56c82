"""Stops a run that cannot end well."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from mmdet.models import BBoxHead, RPNHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.registry import HOOKS
from mmdet.structures import DetDataSample
from mmengine.dist import all_gather_object, all_reduce
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn

from mmunified.errors import UserError, listing
from mmunified.host.runner import bare_model

_LONGEST_TEXT, _MOST_NAMES = 80, 256


def check_loss(loss: Tensor, when: str, names: Callable[[], Iterable[str]]) -> None:
    """Raises on every rank if any rank's loss is not finite, with those ranks' batches' names."""
    failed = ~loss.detach().isfinite()
    failures = failed.int()
    all_reduce(failures)
    if failures:
        parts = all_gather_object(list(names()) if failed else [])
        raise UserError(
            f"The loss is not finite at {when}. Lower the learning rate, or check the batch: "
            + listing(sorted({name for part in parts for name in part}), _MOST_NAMES)
        )


def check_weights(model: nn.Module, step: int) -> None:
    """A finite loss can have gradients, or BatchNorm statistics, that are not."""
    statistics = [(name, x) for name, x in model.named_buffers() if "running_" in name]
    for name, tensor in [*model.named_parameters(), *statistics]:
        if not torch.isfinite(tensor).all():
            raise UserError(
                f"{name} is not finite after step {step}, so nothing was saved: lower the "
                "learning rate"
            )


def _names(sample: DetDataSample) -> list[str]:
    """Its images and texts."""
    paths, texts = sample.get("mixed_paths", [sample.get("img_path")]), sample.get("text") or ()
    quoted = [repr(text[:_LONGEST_TEXT]) for text in ([texts] if isinstance(texts, str) else texts)]
    return [*map(str, filter(None, paths)), *quoted]


@HOOKS.register_module()
class SanityHook(Hook):
    """Checks the class count before step 1, each step's loss, and the weights that are saved."""

    priority = "VERY_HIGH"

    def before_train(self, runner: Runner) -> None:
        wanted = len(runner.train_dataloader.dataset.metainfo["classes"])
        for name, head in bare_model(runner).named_modules():
            proposes = isinstance(head, RPNHead) or name.startswith("rpn_head")
            if isinstance(head, BaseDenseHead | BBoxHead) and not proposes:
                count = getattr(head, "num_classes", wanted)
                if count != wanted:
                    raise UserError(
                        f"The data has {wanted} classes and the model {count}: set "
                        f"model.{name}.num_classes={wanted}"
                    )

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        def names() -> list[str]:
            return [name for sample in data_batch["data_samples"] for name in _names(sample)]

        check_loss(outputs["loss"], f"step {runner.iter + 1}", names)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        check_weights(bare_model(runner), runner.iter)
