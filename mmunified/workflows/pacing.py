"""How many epochs fit in a time budget, from a short trial."""

import copy
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object
from mmengine.runner import Runner

from mmunified.errors import UserError
from mmunified.host.runner import quiet_runner
from mmunified.workflows.settings import VALIDATIONS

_MARGIN = 0.92  # for hooks, checkpoints and a trial's noise
_SIDE_SHARE = 0.2  # Loading and validation are multiplied too, and one stall would set their pace.
_CLOSING_SECONDS = 3  # starting the real run, and drawing its pictures


def epochs_within(cfg: Config, deadline: float) -> int:
    """The most epochs that end, with their validations, by ``deadline`` on the monotonic clock."""
    cfg = copy.deepcopy(cfg)
    with tempfile.TemporaryDirectory() as cfg.work_dir, quiet_runner(cfg) as runner:
        # Long enough that a passing stall does not set the pace of a long run.
        trial = _slowest(float(np.clip(0.03 * (deadline - time.monotonic()), 2, 15)))
        first_epoch, epoch = _epoch_seconds(runner, trial)
        validation = _validation_seconds(runner, trial) + _saving_seconds(runner)
        # A hook that works before the first step declares how long.
        hooks = [hook for hook in runner.hooks if hasattr(hook, "expected_seconds")]
        opening = first_epoch - epoch + sum(hook.expected_seconds(runner) for hook in hooks)
    left = -_slowest(opening - _MARGIN * (deadline - time.monotonic() - _CLOSING_SECONDS))
    epochs = int(max(left / (epoch + validation), (left - VALIDATIONS * validation) / epoch))
    if epochs < 1:
        raise UserError(
            f"A run of one epoch takes over {(opening + epoch + validation) / 60:.1f} minutes "
            "here: raise --minutes, or lower --size"
        )
    return epochs


def _slowest(seconds: float) -> float:
    """Ranks must take the same steps, and make the same plan."""
    return max(all_gather_object(seconds))


def _seconds(work: Callable[[], object], at_least: float) -> float:
    """The median time of ``work``, repeated for ``at_least`` seconds."""
    times: list[float] = []
    while not times or sum(times) < at_least:
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(_slowest(time.perf_counter() - start))
    return float(np.median(times))


def _saving_seconds(runner: Runner) -> float:
    """best.pth holds the weights, and last.pth about three times as much."""
    return 4 * _seconds(lambda: torch.save(runner.model.state_dict(), f"{runner.work_dir}/w"), 0)


def _batch_loader(loader: torch.utils.data.DataLoader) -> Callable[[], dict]:
    """Loads the same batch at each call, so that a second call shows what caching saves."""
    indices = next(iter(loader.batch_sampler or ()))

    def load() -> dict:
        np.random.seed(0)
        return loader.collate_fn([loader.dataset[index] for index in indices])

    return load


def _step_seconds(loading: float, computing: float, workers: int) -> float:
    return max(loading / workers, computing) if workers else loading + computing


def _epoch_seconds(runner: Runner, trial: float) -> tuple[float, float]:
    """The time of the first epoch, which fills any image cache, and of each later one."""
    loader, model = runner.train_dataloader, runner.model.train()
    wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    for group in wrapper.param_groups:
        group["lr"] = 0.0  # Without its warm-up the real rate could diverge.
    load = _batch_loader(loader)
    cold, warm = _seconds(load, 0), _seconds(load, _SIDE_SHARE * trial)
    batch = load()
    model.train_step(batch, wrapper)
    computing = _seconds(lambda: model.train_step(batch, wrapper), trial)
    first, later = (_step_seconds(t, computing, loader.num_workers) for t in (cold, warm))
    return first * len(loader), later * len(loader)


@torch.no_grad()
def _validation_seconds(runner: Runner, trial: float) -> float:
    loader, model = runner.val_dataloader, runner.model.eval()
    load = _batch_loader(loader)
    batch = load()
    loading = _seconds(load, _SIDE_SHARE * trial / 2)
    model.val_step(batch)
    computing = _seconds(lambda: model.val_step(batch), _SIDE_SHARE * trial)
    return _step_seconds(loading, computing, loader.num_workers) * len(loader)
