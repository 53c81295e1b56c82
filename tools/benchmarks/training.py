"""Training steps of each method. The rate is 0, so that trained weights stay as they are."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from benchmarks import plain_cpc
from benchmarks.comparing import DEVICE, ON_GPU, OUR_DTYPE, Comparison, Ours, both
from benchmarks.loading import stock_mosaics
from benchmarks.materials import Materials
from benchmarks.plain import plain
from benchmarks.sides import Job
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.optim import build_optim_wrapper
from mmengine.runner import Runner

from mmunified.engine.replayed_steps import replay_training
from mmunified.host import precision
from mmunified.host.checkpoints import read_checkpoint
from mmunified.workflows.jobs import job_for
from mmunified.workflows.settings import drop_pretrained
from mmunified.workflows.zoo import load_config


class Run(NamedTuple):
    """``steps`` make a round. Without ``loading``, every step takes the same batch."""

    name: str
    data: Path
    weights: Path | None
    size: int
    batch_size: int
    steps: int = 1
    loading: bool = True

    def __str__(self) -> str:
        steps = f"{self.steps} training steps" if self.steps > 1 else "training step"
        images = f"{self.batch_size} images at {self.size}"
        return f"`{self.name}`, {steps} of {images}{', with loading' * self.loading}"

    def config(self) -> Config:
        cfg = load_config(self.name)
        drop_pretrained(cfg)
        cfg.train_dataloader.update(batch_size=self.batch_size, drop_last=True)
        job_for(cfg).set_size(cfg, self.size)
        job_for(cfg).use_data(cfg, self.data)
        if self.name == "unit-detr":  # AdamW, as in its peer
            cfg.optim_wrapper = load_config("unit").optim_wrapper
        cfg.optim_wrapper.optimizer.lr = 0.0
        if ON_GPU:  # An epoch of a small set would be over before the workers had got ahead.
            cfg.train_dataloader.sampler = dict(type="InfiniteSampler")
        return cfg

    def model(self, cfg: Config) -> Any:
        model = MODELS.build(cfg.model)
        if self.weights:
            model.load_state_dict(read_checkpoint(self.weights)["state_dict"])
        return model.to(DEVICE).train()

    def job(self, step: Callable[[Any], dict], loader: Any) -> Job:
        """Its result is the first step's loss."""
        if not len(loader):
            raise ValueError(f"{self.data} has fewer than {self.batch_size} training images")
        np.random.seed(0)
        torch.manual_seed(0)
        batches, losses = itertools.chain.from_iterable(itertools.repeat(loader)), []
        batches = batches if self.loading else itertools.repeat(next(batches))
        # Workers fill their queue while other sides are timed, which a real run has no time for.
        queued = 1 + loader.prefetch_factor * loader.num_workers if loader.num_workers else 0
        return Job(
            # A run reads each loss, and so waits for a GPU at each step.
            lambda: losses.extend(step(next(batches))["loss"].item() for _ in range(self.steps)),
            lambda: losses[0],
            lead_in=lambda: all(True for _ in itertools.islice(batches, queued)),
        )


def _peer_wrapper(model: Any, cfg: Config, dtype: torch.dtype) -> Any:
    """Ours with its precision set, which leaves the C library's allocator as it is."""
    name = str(dtype).removeprefix("torch.")
    settings = {**cfg.optim_wrapper, "type": "MixedPrecisionOptimWrapper", "dtype": name}
    with patch.object(precision, "keep_freed_memory"):
        return build_optim_wrapper(model, settings)


def _stepping(run: Run, model: Any, wrapper: Any, cfg: Config, stock: bool = True) -> Job:
    collating = {"collate_fn": {"type": "pseudo_collate"}} if stock else {}
    loader = Runner.build_dataloader({**cfg.train_dataloader, **collating}, seed=0)
    return run.job(partial(model.train_step, optim_wrapper=wrapper), loader)


def _ours(run: Run) -> Job:
    replay_training(model := run.model(cfg := run.config()))
    return _stepping(run, model, build_optim_wrapper(model, cfg.optim_wrapper), cfg, stock=False)


def _plain(run: Run, dtype: torch.dtype) -> Job:
    model = plain(run.model(cfg := run.config()))
    if run.loading and cfg.train_dataloader.dataset.type == "MosaicDataset":
        cfg.train_dataloader.dataset = stock_mosaics(cfg.train_dataloader.dataset)
    return _stepping(run, model, _peer_wrapper(model, cfg, dtype), cfg)


def _stock_detr(run: Run, dtype: torch.dtype) -> Job:
    stock = get_config("mmdet::detr/detr_r50_8xb2-150e_coco.py")
    stock.optim_wrapper.optimizer.lr = 0.0
    model = MODELS.build(stock.model).to(DEVICE).train()
    return _stepping(run, model, _peer_wrapper(model, stock, dtype), run.config())


def _plain_cpc(run: Run, dtype: torch.dtype) -> Job:
    """Its result is its loss and ours, on the same patches."""
    model = run.model(cfg := run.config()).to(memory_format=torch.contiguous_format)
    wrapper, loader = _peer_wrapper(model, cfg, dtype), plain_cpc.loader(cfg, model)

    def step(patches: torch.Tensor) -> dict:
        with wrapper.optim_context(model):
            loss = plain_cpc.loss(model, patches.flatten(0, 1).to(DEVICE))
        wrapper.update_params(loss)
        return {"loss": loss}

    def losses() -> tuple[float, float]:
        patches = next(iter(plain_cpc.loader(cfg, model))).flatten(0, 1).to(DEVICE)
        theirs = plain_cpc.loss(model, patches).item()
        with precision.autocast(DEVICE, OUR_DTYPE):
            return theirs, model.head.loss(model.encode(patches))["loss_infonce"].item()

    return run.job(step, loader)._replace(result=losses)


def _comparison(run: Run, beside: str, peer: Callable, target: float | None, **more: Any):
    ours = Ours(partial(_ours, run), OUR_DTYPE, 2 if ON_GPU else target)
    return Comparison(str(run), beside, partial(peer, run), [ours], **more)


def yolor(given: Materials) -> Iterator[Comparison]:
    if ON_GPU:
        for name, size, batch in (
            ("yolor-tiny", 320, 8),
            ("yolor-csp", 320, 32),
            ("yolor-csp", 640, 16),
        ):
            run = Run(name, given.data, given.weights(name), size, batch, 20)
            yield _comparison(run, "Plain, with mmdet's mosaics", _plain, None, rounds=3)
        return
    for name, batch in (("yolor-tiny", 8), ("yolor-csp", 2)):
        for size in (320, 640):
            run = Run(name, given.data, given.weights(name), size, batch, loading=False)
            rounds = 9 if name == "yolor-tiny" else 3
            yield _comparison(
                run, "Plain", _plain, 2, accuracy=partial(both, "Loss"), rounds=rounds
            )


def multipath(given: Materials) -> Iterator[Comparison]:
    lite = partial(Run, "multipath-lite", given.data, given.weights("multipath-lite"))
    runs = [lite(320, 2, 2), lite(640, 2, 2)]
    if ON_GPU:
        runs = [lite(320, 2, 20), Run("multipath-vgg16", given.coco, None, 1000, 4, 20)]
    for run in runs:
        yield _comparison(run, "Plain, from stock operations", _plain, None, same_arithmetic=False)


def detr(given: Materials) -> Iterator[Comparison]:
    batch, steps = (8, 10) if ON_GPU else (2, 1)
    for size in (800, 1333) if ON_GPU else (533, 800):
        run = Run("unit-detr", given.coco, None, size, batch, steps)
        yield _comparison(run, "mmdet's DETR", _stock_detr, None, same_arithmetic=False, rounds=3)


def cpc(given: Materials) -> Iterator[Comparison]:
    for size, batch in ((32, 64), (64, 16)):
        weights, scale = given.weights("cpc-lite"), 3 if ON_GPU else 1
        run = Run("cpc-lite", given.unlabelled, weights, size, scale * batch, scale * 4)
        yield _comparison(run, "Plain", _plain_cpc, 3, accuracy=lambda pair, _: both("Loss", *pair))
