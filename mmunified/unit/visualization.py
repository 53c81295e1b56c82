"""Drawing a UniT's results during a run."""

from collections.abc import Sequence
from typing import Any

from mmdet.engine.hooks import DetVisualizationHook
from mmdet.registry import HOOKS
from mmengine.runner import Runner


@HOOKS.register_module()
class UniTVisualizationHook(DetVisualizationHook):
    """Draws each detection task with its own class names, and passes over the other tasks."""

    def after_val_iter(self, runner: Runner, outputs: Sequence, **batch: Any) -> None:
        if self._prepare(runner.val_dataloader, outputs):
            super().after_val_iter(runner, outputs=outputs, **batch)

    def after_test_iter(self, runner: Runner, outputs: Sequence, **batch: Any) -> None:
        if self._prepare(runner.test_dataloader, outputs):
            super().after_test_iter(runner, outputs=outputs, **batch)

    def _prepare(self, loader: Any, outputs: Sequence) -> bool:
        if not self.draw or "pred_instances" not in outputs[0]:
            return False
        self._visualizer.dataset_meta = loader.dataset.tasks[outputs[0].task].metainfo
        return True
