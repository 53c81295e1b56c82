"""The hook's training loop, and its two files."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import broadcast_object_list, is_distributed, is_main_process, master_only
from mmengine.model import MMDistributedDataParallel
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from tqdm import tqdm

from mmunified.cpc.batch_norm import recompute_statistics
from mmunified.cpc.crops import RandomCrops
from mmunified.cpc.model import CPC
from mmunified.cpc.steps import load_batches, set_rate
from mmunified.engine.run_folder import set_aside
from mmunified.engine.sanity import check_loss, check_weights
from mmunified.engine.saving import save_checkpoint
from mmunified.engine.steps import seed_all
from mmunified.host.checkpoints import read_checkpoint

ENCODER_FILE, RESUME_FILE = "encoder.pth", "encoder_last.pth"
SIGNATURE_KEY, FROM_LOADED_KEY = "cpc_signature", "cpc_from_loaded_weights"
_STATISTICS_BATCHES, _STATISTICS_BATCH = 16, 8


@dataclass
class Pretrainer:
    """Trains ``model``, or goes on from a file in the work folder that has the same signature.

    A step's batch, augmentation and rate follow from the seed and its number, so a resumed run
    ends as an uninterrupted one does.
    """

    runner: Runner
    model: CPC
    wrapper: OptimWrapper
    crops: RandomCrops
    meta: dict[str, Any]  # of the files
    steps: int

    def run(self, log_interval: int, save_seconds: float) -> None:
        if self._load(ENCODER_FILE):
            self.runner.logger.info(f"CPC pretraining is already done: using {ENCODER_FILE}")
            return
        start = 0
        if saved := self._load(RESUME_FILE):
            self.wrapper.load_state_dict(saved["optimizer"])
            start, self.crops.seed = saved["meta"]["iter"], saved["meta"]["seed"]
            self.runner.logger.info(f"Resuming CPC pretraining after step {start}")
        self._train(start, log_interval, save_seconds)
        recompute_statistics(self.model.backbone, self._whole_images())
        self._save(ENCODER_FILE, self.steps)
        if is_main_process():
            Path(self.runner.work_dir, RESUME_FILE).unlink(missing_ok=True)

    def step(self, model: Any, step: int, batch: dict) -> dict[str, torch.Tensor]:
        seed_all(self.crops.seed, step, self.crops.rank)
        set_rate(self.wrapper, step, self.steps)
        outputs = model.train_step({"inputs": batch["inputs"]}, self.wrapper)
        check_loss(outputs["loss"], f"step {step + 1} of CPC pretraining", lambda: batch["paths"])
        return {name: value.detach() for name, value in outputs.items() if name != "loss"}

    def _train(self, start: int, log_interval: int, save_seconds: float) -> None:
        model: Any = self.model
        if is_distributed():  # A backbone's other outputs may have layers of their own.
            device = next(model.parameters()).device
            model = MMDistributedDataParallel(
                model, device_ids=[device], find_unused_parameters=True
            )
        workers = self.runner.train_dataloader.num_workers
        batches = load_batches(self.crops, range(start, self.steps), workers)
        hidden = None if is_main_process() else True  # None: unless there is a terminal
        bar = tqdm(
            batches, "CPC pretraining", self.steps, initial=start, unit="step", disable=hidden
        )
        recent, saved_at = defaultdict(list), time.monotonic()
        for done, batch in enumerate(bar, start + 1):
            for name, value in self.step(model, done - 1, batch).items():
                recent[name].append(value)
            if done % log_interval == 0 or done == self.steps:
                means = {name: torch.stack(values).mean().item() for name, values in recent.items()}
                self._log(done, means)
                bar.set_postfix(means, refresh=False)
                recent.clear()
            if time.monotonic() - saved_at >= save_seconds:
                self._save(RESUME_FILE, done, optimizer=self.wrapper.state_dict())
                saved_at = time.monotonic()

    def _whole_images(self) -> Iterator[torch.Tensor]:
        """What the detector will see. BatchNorm's statistics so far are of augmented patches."""
        whole = replace(self.crops, side=None, batch_size=_STATISTICS_BATCH)
        for step in range(min(_STATISTICS_BATCHES, len(whole.images) // _STATISTICS_BATCH + 1)):
            images = self.model.data_preprocessor({"inputs": whole(step)["inputs"]})["inputs"]
            height, width = (
                side // 32 * 32 or side for side in images.shape[-2:]
            )  # for any stride
            yield images[..., :height, :width].contiguous(memory_format=torch.channels_last)

    def _log(self, done: int, means: dict[str, float]) -> None:
        figures = "  ".join(f"{name}: {value:.4f}" for name, value in means.items())
        self.runner.logger.info(f"CPC pretraining [{done}/{self.steps}]  {figures}")
        self.runner.visualizer.add_scalars(means, step=done, file_path="cpc_pretraining.json")

    def _load(self, name: str) -> dict | None:
        """The file, with its weights now in the model, if it is this run's."""
        found: list[dict | None] = [None]
        path = Path(self.runner.work_dir, name)
        if is_main_process() and path.exists():
            saved = read_checkpoint(path)
            if saved.get("meta", {}).get(SIGNATURE_KEY) == self.meta[SIGNATURE_KEY]:
                found = [saved]
            else:
                folder = set_aside(path.parent, [name], self.runner.timestamp)
                self.runner.logger.warning(f"Moved another pretraining's {name} to {folder}")
        broadcast_object_list(found)
        if found[0]:
            self.model.load_state_dict(found[0]["state_dict"])
        return found[0]

    @master_only
    def _save(self, name: str, done: int, **more: dict) -> None:
        check_weights(self.model, done)
        meta = {**self.meta, "iter": done, "seed": self.crops.seed}
        weights = {key: tensor.cpu() for key, tensor in self.model.state_dict().items()}
        content = {"meta": meta, "state_dict": weights, **more}
        save_checkpoint(content, Path(self.runner.work_dir, name))
