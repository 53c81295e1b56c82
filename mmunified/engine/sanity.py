"""Stops a run that cannot end well."""

from typing import Any

from mmdet.models import BBoxHead, RPNHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.errors import UserError
from mmunified.host.runner import bare_model


@HOOKS.register_module()
class SanityHook(Hook):
    """Checks the class count before step 1, and that each loss is finite before it is saved."""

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
        if not outputs["loss"].isfinite():
            samples = data_batch["data_samples"]
            paths = {p for s in samples for p in s.get("mixed_paths", [s.get("img_path", "")])}
            raise UserError(
                f"The loss is not finite at step {runner.iter + 1}. Lower the learning rate, or "
                f"check the batch's images: {', '.join(sorted(paths))}"
            )
