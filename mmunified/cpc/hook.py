"""Pretraining in one line of any detector's config."""

import hashlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmdet.utils import OptConfigType
from mmengine.dist import get_dist_info
from mmengine.hooks import Hook
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.runner import Runner

from mmunified.cpc import stand_in
from mmunified.cpc.crops import RandomCrops, default_grid, input_shape, pretraining_images
from mmunified.cpc.datasets import ResizedImages
from mmunified.cpc.model import CPC
from mmunified.cpc.pretrainer import FROM_LOADED_KEY, SIGNATURE_KEY, Pretrainer
from mmunified.engine import GroupedOptimWrapperConstructor
from mmunified.engine.checkpoint_hook import FORMAT_KEY, FORMAT_VERSION, TRAINED_ON_KEY
from mmunified.engine.steps import seed_all
from mmunified.errors import UserError
from mmunified.host.runner import bare_model, has_loaded_weights, is_resuming

_HEAD = {"context_width": 64, "context_blocks": 2}
_OPTIMIZER = {"type": "MuonAdamW", "lr": 0.005, "weight_decay": 0.05}
_LOADED_RATE = 0.1  # The context networks start at random, and would wreck loaded weights.


@HOOKS.register_module()
class CPCPretrainHook(Hook):
    """Before step 1, pretrains the detector's backbone with CPC, and saves ``encoder.pth``.

    It uses the training images without their labels, and never a copy of an evaluated image. An
    interrupted pretraining goes on when the same run is started again. A resumed detector is left
    alone.

    Args:
        max_iters: The number of steps.
        unlabelled: One or more folders of further images.
        batch_size: Images on each rank.
        size: The images' long side; by default the detector's.
        grid, augment, head: Changes to those settings of ``CPC``.
        optimizer: Changes to Muon's settings, or another optimiser if it has a ``type``. A backbone
            with loaded weights learns at a tenth of the rate.
        log_interval: In steps.
        save_seconds: How often the state to resume from is written.
    """

    priority = "HIGH"  # after the checks of the run's settings, and before other hooks use weights

    def __init__(
        self,
        max_iters: int,
        unlabelled: str | Sequence[str] | None = None,
        batch_size: int = 16,
        size: int | None = None,
        grid: OptConfigType = None,
        augment: OptConfigType = None,
        head: OptConfigType = None,
        optimizer: OptConfigType = None,
        log_interval: int = 50,
        save_seconds: float = 60,
    ) -> None:
        if max_iters < 0 or batch_size < 1 or log_interval < 1:
            raise UserError(
                "CPCPretrainHook needs a batch_size and a log_interval of 1 or more, and max_iters "
                "of 0 or more"
            )
        self.max_iters, self.batch_size, self.size = int(max_iters), batch_size, size
        self.folders = [unlabelled] if isinstance(unlabelled, str | Path) else unlabelled or []
        self.grid, self.augment = dict(grid or {}), dict(augment or {})
        self.head = {**_HEAD, **(head or {})}
        optimizer = dict(optimizer or {})
        self.optimizer = optimizer if "type" in optimizer else _OPTIMIZER | optimizer
        self.log_interval, self.save_seconds = log_interval, save_seconds
        self._checkpoint_keys: set[str] = set()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        state = checkpoint.get("state_dict", checkpoint)
        self._checkpoint_keys = {key.removeprefix("module.") for key in state}

    def before_train(self, runner: Runner) -> None:
        if not self.max_iters or (is_resuming(runner) and has_loaded_weights(runner)):
            return
        backbone = stand_in.backbone_of(bare_model(runner))
        if pretrainer := self._prepare(runner):
            pretrainer.run(self.log_interval, self.save_seconds)
            backbone.load_state_dict(pretrainer.model.backbone.state_dict())
        seed_all(runner.seed)  # Later hooks draw the same, however many steps were left.

    def expected_seconds(self, runner: Runner) -> float:
        """How long ``before_train`` will take, from a few steps."""
        times = []
        if self.max_iters and (trial := self._prepare(runner)):
            batch = trial.crops(0)
            for step in range(4):
                start = time.perf_counter()
                trial.step(trial.model, step, batch)
                times.append(time.perf_counter() - start)
        return self.max_iters * float(np.median(times[1:] or 0))

    def _prepare(self, runner: Runner) -> Pretrainer | None:
        detector = bare_model(runner)
        seed_all(runner.seed)
        np.random.seed(0)  # Every rank must measure the same image.
        short, long = input_shape(runner)
        size = self.size or long
        settings = {
            "grid": default_grid(short * size // long, **self.grid),
            "augment": self.augment,
            "head": self.head,
            "data_preprocessor": stand_in.preprocessor_settings(detector),
        }
        loaded = stand_in.loaded_keys(detector, self._checkpoint_keys)
        model = stand_in.build_stand_in(detector, loaded, settings)
        if not any(parameter.requires_grad for parameter in model.backbone.parameters()):
            runner.logger.warning("No CPC pretraining: the whole backbone is loaded and frozen")
            return None
        images, grid = pretraining_images(runner, self.folders), model.grid
        runner.logger.info(
            f"CPC pretraining on {len(images):,} images at {size} pixels: "
            f"{grid.cells}×{grid.cells} patches of {grid.patch} at stride {grid.stride}"
        )
        resized = ResizedImages(list(images.values()), size, min_side=grid.span)
        meta = {
            FORMAT_KEY: FORMAT_VERSION,
            TRAINED_ON_KEY: torch.tensor(list(images)),
            SIGNATURE_KEY: self._signature(runner, model, loaded, [settings, size, list(images)]),
            FROM_LOADED_KEY: bool(loaded),
            "dataset_meta": {"classes": ()},
            "cfg": stand_in.stored_config(
                runner.cfg.to_dict().get("model"), settings, max(size, grid.span)
            ),
        }
        crops = RandomCrops(resized, grid.span, self.batch_size, runner.seed, *get_dist_info())
        wrapper = self._build_wrapper(runner, model, _LOADED_RATE if loaded else 1.0)
        return Pretrainer(runner, model, wrapper, crops, meta, self.max_iters)

    def _build_wrapper(self, runner: Runner, model: CPC, backbone_rate: float) -> OptimWrapper:
        """In the detector's precision."""
        theirs = runner.build_optim_wrapper(runner.optim_wrapper)
        mixed = isinstance(theirs, AmpOptimWrapper)
        dtype = (theirs.cast_dtype or torch.float16) if mixed else torch.float32
        settings = {
            "dtype": str(dtype).removeprefix("torch."),
            "optimizer": self.optimizer,
            "clip_grad": {"max_norm": 1.0},
        }
        rates = {"custom_keys": {"backbone": {"lr_mult": backbone_rate}}}
        return GroupedOptimWrapperConstructor(settings, rates)(model)

    def _signature(self, runner: Runner, model: CPC, loaded: set[str], facts: Any) -> str:
        """What the result depends on, but for a seed that the runner drew by itself."""
        seed = runner.cfg.get("randomness", {}).get("seed")
        run = seed, runner.world_size, self.max_iters, self.batch_size, self.optimizer
        learning = [parameter.requires_grad for parameter in model.parameters()]
        shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
        digest = hashlib.sha256(json.dumps([facts, run, learning, shapes], sort_keys=True).encode())
        for key, tensor in model.backbone.state_dict().items():
            if key in loaded:
                digest.update(tensor.float().cpu().numpy().tobytes())
        return digest.hexdigest()
