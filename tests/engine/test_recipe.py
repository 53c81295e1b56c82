"""The published optimiser, schedule and EMA under the real runner, against a hand-written loop."""

import math

import numpy as np
import pytest
import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn

from mmunified.engine import GroupedOptimWrapperConstructor, MuonAdamW, RampedEMA
from mmunified.engine.muon import orthogonalise
from mmunified.host.precision import fastest_dtype
from mmunified.implicit import ImplicitPointwise
from models import build, config

EPOCHS, STEPS = 8, 8


class Toy(BaseModel):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm = nn.BatchNorm2d(2)
        self.layer = ImplicitPointwise(2, 1, refine=dict(operator="multiply"))

    def forward(self, x, mode="loss"):
        return {"loss": 0.02 * (self.layer(self.norm(x)) - x[:, :1] * 3).square().mean()}


def batches(size):
    torch.manual_seed(1)
    return torch.utils.data.DataLoader([{"x": x} for x in torch.randn(STEPS * size, 2, 2, 2)], size)


def by_hand(batch, auto_scale):
    """Section by section as published, with the warm-up cut to a quarter of this short run."""
    model = Toy()
    groups = [[model.layer.conv.weight], [model.norm.bias, model.layer.conv.bias]]
    groups.append([model.norm.weight, *model.layer.refine.parameters()])
    optimizer = torch.optim.SGD([{"params": g} for g in groups], 0.01, 0.9, nesterov=True)
    n = 1 if auto_scale else max(round(64 / batch), 1)
    optimizer.param_groups[0]["weight_decay"] = 0.05 * (1 if auto_scale else batch * n / 64)
    scale, gain = (batch / 64, 64) if auto_scale else (1, batch)
    average, updates = None, 0
    for step, data in enumerate([*batches(batch)] * EPOCHS):
        rate = 0.01 * (0.2 + 0.8 * (1 + math.cos(math.pi * (step // STEPS) / EPOCHS)) / 2)
        span = [0, EPOCHS * STEPS / 4]
        for index, group in enumerate(optimizer.param_groups):
            group["lr"] = scale * np.interp(step, span, [0.1 if index == 1 else 0, rate])
            group["momentum"] = np.interp(step, span, [0.8, 0.937])
        (model(**data)["loss"] * gain).backward()
        if (step + 1) % round(np.interp(step, span, [1, n])) == 0:
            optimizer.step()
            optimizer.zero_grad()
            updates += 1
            decay = 0.9999 * (1 - math.exp(-updates / 5)) if average else 0
            state = {k: v for k, v in model.state_dict().items() if v.is_floating_point()}
            average = {k: decay * (average or state)[k] + (1 - decay) * v for k, v in state.items()}
    return model.state_dict(), average


@pytest.mark.legacy
@pytest.mark.parametrize("batch, auto_scale", [(16, False), (96, False), (16, True)])
def test_published_recipe(batch, auto_scale, tmp_path):
    cfg = config(
        "yolor/yolor-csp_coco",
        optim_wrapper__dtype="float32",
        optim_wrapper__optimizer__weight_decay=0.05,
    )
    hooks = dict(schedule=cfg.default_hooks.schedule, ema=dict(cfg.default_hooks.ema, ramp=5))
    runner = Runner(
        Toy(),
        str(tmp_path),
        train_dataloader=batches(batch),
        train_cfg=dict(by_epoch=True, max_epochs=EPOCHS),
        optim_wrapper=cfg.optim_wrapper,
        auto_scale_lr=dict(cfg.auto_scale_lr, enable=auto_scale),
        default_hooks=dict(hooks, checkpoint=None),
        default_scope="mmdet",
        experiment_name=tmp_path.name,
    )
    found = runner.train().cpu().state_dict()
    weights, average = by_hand(batch, auto_scale)
    torch.testing.assert_close(found, weights)
    ema = next(hook for hook in runner.hooks if hasattr(hook, "ema_model")).ema_model.module
    torch.testing.assert_close({key: ema.state_dict()[key].cpu() for key in average}, average)


def test_an_ema_with_a_horizon_lags_by_that_share_of_the_run():
    model = nn.Linear(1, 1)
    ema = RampedEMA(model, horizon=0.1)
    for step in range(1, 1001):
        nn.init.constant_(model.weight, step)
        ema.update_parameters(model)
    assert ema.module.weight.item() == pytest.approx(1000 / 1.1, abs=2)


def test_rate_factors_and_precision_under_amp():
    model = build("yolor/yolor-tiny_coco")
    settings = dict(
        type="AmpOptimWrapper",
        loss_scale="dynamic",
        optimizer=dict(type="SGD", lr=1, weight_decay=0.1),
    )
    paramwise = dict(custom_keys=dict(backbone=dict(lr_mult=0.25)))
    wrapper = GroupedOptimWrapperConstructor(settings, paramwise)(model)
    group_of = {p: group for group in wrapper.optimizer.param_groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        assert group_of[parameter]["lr"] == (0.25 if name.startswith("backbone") else 1)
        assert group_of[parameter]["weight_decay"] == (0.1 if name.endswith("conv.weight") else 0)
    with wrapper.optim_context(model):
        features = model.extract_feat(torch.rand(1, 3, 64, 64))
        assert features[0].dtype == fastest_dtype(torch.device("cpu"))
        assert model.bbox_head(features)[0][0].dtype == torch.float32


@pytest.mark.parametrize("shape", [(16, 144), (64, 8)])
def test_orthogonalise_approaches_the_polar_factor(shape):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape) * torch.tensor([1e-6, 1, 1e3])[:, None, None]
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    diagonal = u.mT @ orthogonalise(matrices).float() @ vh.mT
    assert (diagonal - torch.eye(min(shape))).abs().max() < 0.35


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch 2.9")
def test_muon_equals_pytorchs_on_the_flattened_kernel():
    torch.manual_seed(0)
    start = [torch.randn(8, 6, 3, 3).contiguous(memory_format=torch.channels_last), torch.randn(8)]
    ours = [nn.Parameter(tensor.clone()) for tensor in start]
    theirs = [nn.Parameter(start[0].flatten(1).clone()), nn.Parameter(start[1].clone())]
    groups = [
        dict(params=[p], role=role) for p, role in zip(ours, ("weights", "biases"), strict=True)
    ]
    settings = dict(lr=0.1, weight_decay=0.1)
    optimizers = [
        MuonAdamW(groups, **settings),
        torch.optim.Muon(theirs[:1], momentum=0.9, adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[1:], **settings),
    ]
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours[0] - start[0]).abs().max() > 0.15
    torch.testing.assert_close(ours[0].flatten(1), theirs[0], atol=0.006, rtol=0)
    torch.testing.assert_close(ours[1], theirs[1])
