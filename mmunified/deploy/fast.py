"""A model in its fastest form, for our predictor and for MMEngine's test loop."""

import copy
from itertools import chain
from typing import Any

from mmdet.models import BaseDetector, RPNHead
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.deploy.fold import fold
from mmunified.deploy.packing import pack_when_used
from mmunified.host.memory import keep_freed_memory
from mmunified.host.precision import MixedPrecisionModel
from mmunified.host.runner import bare_model
from mmunified.ops.cuda_graphs import Replayed, wants_graphs
from mmunified.rcnn import RegionDetector, RegionRoIHead
from mmunified.unit import UniT, UniTDetectionHead
from mmunified.unit.image_encoder import ImageEncoder
from mmunified.unit.transformer import Decoder
from mmunified.yolor import YOLOR

# The methods that a GPU replays as graphs.
_REPLAYED = {
    YOLOR: "dense_outputs",
    RegionDetector: "extract_feat",
    RPNHead: "forward",
    RegionRoIHead: "region_outputs",
    UniT: "extract_feat",
    ImageEncoder: "forward",
    Decoder: "forward",
    UniTDetectionHead: "decode",
}


def folded(model: Any) -> Any:
    """A UniT that detects nothing cannot be tried on a blank image alone, and its backbone can."""
    if not isinstance(model, UniT) or model.bbox_head is not None:
        return fold(model)
    if hasattr(model, "backbone"):
        fold(model.backbone, next(model.parameters()).new_zeros(1, 3, 64, 64))
    return model


def fastest(model: Any) -> Any:
    """Rewrites a model on its device, for ``test_step`` alone. Stock models are only folded."""
    model = folded(model)
    if isinstance(model, MixedPrecisionModel):
        pack_when_used(model)
        keep_freed_memory()
        if wants_graphs(model.test_setting()[0]):
            _replay_networks(model)
    return model


def _replay_networks(model: Any) -> None:
    for part in model.modules():
        for kind, name in _REPLAYED.items():
            if isinstance(part, kind):
                setattr(part, name, Replayed(getattr(part, name)))


@HOOKS.register_module()
class FastTestHook(Hook):
    """Has the test loop run the ``fastest`` form of a detector. The runner's own stays whole."""

    priority = "LOWEST"  # after the EMA hook has put the weights in place

    def before_test_epoch(self, runner: Runner) -> None:
        self._own, model = runner.model, bare_model(runner)
        if isinstance(model, BaseDetector):
            tensors = chain(model.parameters(), model.buffers())
            sharing = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
            runner.model = fastest(sharing.eval())

    def after_test_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        runner.model = self._own
