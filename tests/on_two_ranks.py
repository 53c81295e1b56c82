"""Run by torchrun for test_ranks.py. Each rank saves what it found."""

import json
import sys
from pathlib import Path

import torch
from mmdet.registry import METRICS
from mmengine.dist import barrier, get_rank
from mmengine.evaluator import BaseMetric

from commands import mmunified
from families import FAMILIES, At, small_run, train
from mmunified.cpc.head import CPCHead
from mmunified.errors import UserError
from mmunified.host.distributed import join_ranks
from mmunified.host.runner import bare_model
from mmunified.workflows.settings import components


@METRICS.register_module(force=True)
class TopScores(BaseMetric):
    """Unlike an untrained model's AP, it depends on every image's prediction."""

    default_prefix = "top"

    def process(self, data_batch, data_samples):
        self.results += [one["pred_instances"]["scores"].max().item() for one in data_samples]

    def compute_metrics(self, results):
        return {f"score{n}": score for n, score in enumerate(results)}


def short_run(family, root, data):
    """Four steps on each rank, validated at the end."""
    cfg = small_run(family, root, data)
    cfg.train_cfg.update({"max_epochs": 2} if "max_epochs" in cfg.train_cfg else {"max_iters": 4})
    cfg.train_cfg.val_interval, cfg.randomness.diff_rank_seed = 100, True
    cfg.default_hooks.pop("curves")
    if family == "cpc":
        cfg.model.head.gather = True
    elif family != "unit-tasks":
        cfg.model.test_dtype = "float32"
        cfg.val_evaluator = [cfg.val_evaluator, dict(type="TopScores")]
        for part in components(cfg.model):
            part.update({"score_thr": 0} if "score_thr" in part else {})
    return cfg


def gathered_loss(images):
    """The loss of some of four images, and its gradient for their latents."""
    torch.manual_seed(0)
    head = CPCHead(8, 3, range(2, 3), context_width=4, gather=True)
    latents = (5 * torch.randn(4, 8, 3, 3))[images].requires_grad_()
    loss = head.loss(latents)["loss_infonce"]
    return loss.detach(), *torch.autograd.grad(loss, latents)


def empty_second_rank(runner, batch):
    for sample in batch["data_samples"]:
        if runner.rank == 1 and "gt_instances" in sample:
            sample.gt_instances = sample.gt_instances[:0]


def trained(cfg, out):
    runner = train(cfg, out, At(empty_second_rank))
    scalars = runner.message_hub.log_scalars
    return {
        "weights": {name: x.detach() for name, x in bare_model(runner).named_parameters()},
        "metrics": {k[4:]: x.current() for k, x in scalars.items() if k.startswith("val/")},
    }


def diverged(cfg, out):
    """The message, and this rank's images, when only the second rank's loss is not finite."""
    paths = []

    def spoil(runner, batch):
        paths.extend(sample.img_path for sample in batch["data_samples"])
        if runner.rank == 1:
            batch["inputs"][0] = batch["inputs"][0] * torch.nan

    try:
        train(cfg, out, At(spoil))
    except UserError as error:
        return str(error), paths


def main(root, data, out, commands):
    join_ranks()
    rank, found = get_rank(), {}
    for family in FAMILIES:
        found[family] = trained(short_run(family, root, data), out / family)
    found["gathered"] = gathered_loss(slice(2 * rank, 2 * rank + 2))
    found["diverged"] = diverged(short_run("multipath", root, data), out / "diverged")
    for name, words in commands.items():
        found[name] = mmunified(*words, "--json")
        barrier()
    torch.save(found, out / f"{rank}.pth")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), json.loads(sys.argv[4]))
