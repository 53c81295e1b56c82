"""Run by torchrun: pretrains in both ways, and saves what each rank ends with."""

import sys
from pathlib import Path

import torch
from mmengine.dist import get_rank

from mmunified.cpc.head import CPCHead
from mmunified.host.runner import bare_model, quiet_runner
from mmunified.workflows.run_config import new_config


def gathered_loss(images):
    """The loss of some of four images, and its gradient for their latents."""
    torch.manual_seed(0)
    head = CPCHead(8, 3, range(2, 3), context_width=4, gather=True)
    latents = (5 * torch.randn(4, 8, 3, 3))[images].requires_grad_()
    loss = head.loss(latents)["loss_infonce"]
    return loss.detach(), *torch.autograd.grad(loss, latents)


def train(model, data, out, size, **options):
    cfg, _ = new_config(model, data, size=size, weights=None, scratch=False, batch_size=8, seed=0)
    cfg.merge_from_dict(
        {"launcher": "pytorch", "work_dir": str(out), "train_cfg.max_epochs": 1, **options}
    )
    with quiet_runner(cfg) as runner:
        runner.train()
    return {"state": bare_model(runner).state_dict(), "metrics": runner.val()}


if __name__ == "__main__":
    images, boxes, out = map(Path, sys.argv[1:])
    hooks = [dict(type="CPCPretrainHook", max_iters=2, batch_size=2, save_seconds=0)]
    still = {"optim_wrapper.optimizer.lr": 0, "custom_hooks": hooks}
    found = {
        "alone": train("cpc-lite", images, out / "alone", 16, **{"model.head.gather": True}),
        "hook": train("yolor-tiny", boxes, out / "hook", 64, **still),
        "gathered": gathered_loss(slice(2 * get_rank(), 2 * get_rank() + 2)),
    }
    torch.save(found, out / f"{get_rank()}.pth")
