"""Testing at the image size that a checkpoint was trained at."""

import copy
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dataset import Compose
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmunified.errors import UserError
from mmunified.host.configs import components
from mmunified.host.runner import is_training
from mmunified.host.safe_config import parse_config


def _sized_steps(cfg: Any) -> list[tuple[dict, str]]:
    steps = components(cfg.get("test_dataloader"))
    return [(step, key) for step in steps for key in ("size", "scale") if key in step]


def sizes_in_testing(cfg: Any) -> list:
    return [step[key] for step, key in _sized_steps(cfg)]


@HOOKS.register_module()
class TrainedSizeHook(Hook):
    """mmdet's ``test.py`` takes the size from the config, which knows nothing of ``--size``.

    Args:
        default: The config's own ``sizes_in_testing``. Sizes that were changed from these stay.
    """

    def __init__(self, default: list) -> None:
        self.default = default

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if is_training(runner) or not self.default or sizes_in_testing(runner.cfg) != self.default:
            return
        text = checkpoint.get("meta", {}).get("cfg", "")
        try:
            sizes = sizes_in_testing(parse_config(text, only=("test_dataloader",)))
        except UserError:  # Another project's checkpoint, whose weights may still fit.
            sizes = []
        if sizes == self.default:
            return
        if list(map(type, sizes)) != list(map(type, self.default)):
            runner.logger.warning(f"The checkpoint's size is unknown: testing at {self.default[0]}")
            return
        if "grid" in runner.cfg.model:  # An encoder's patches were scaled too.
            raise UserError(f"This encoder was trained at {sizes[0]}: use its run's config.py")
        cfg = {"test_dataloader": copy.deepcopy(runner.cfg.test_dataloader)}
        for (step, key), size in zip(_sized_steps(cfg), sizes, strict=True):
            step[key] = size
        steps = cfg["test_dataloader"].dataset.pipeline
        runner.test_dataloader.dataset.pipeline = Compose(steps)
        runner.logger.info(f"Testing at the checkpoint's size, {sizes[0]}")
