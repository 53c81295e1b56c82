import pytest
import torch

from families import FAMILIES, At, small_run, train
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint


def saved_step(folder):
    """That of last.pth, whose tensors must be finite."""
    checkpoint = read_checkpoint(folder / "last.pth")
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())
    return checkpoint["meta"]["iter"]


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "cpc-hook"])
def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_batch(family, root, tmp_path):
    cfg, samples = small_run(family, root), []
    if family == "unit-tasks":
        cfg.train_dataloader.batch_sampler.ratios.update(coco=0, sst2=0)

    def diverge(runner, batch):
        if runner.iter == 1:
            samples.extend(batch["data_samples"])
            for parameter in runner.model.backbone.parameters():
                parameter.data.fill_(torch.nan)

    with pytest.raises(UserError, match="not finite at step 2") as caught:
        train(cfg, tmp_path, At(diverge), default_hooks__checkpoint__seconds=0)
    names = [name for one in samples for name in one.get("mixed_paths", [one.img_path])]
    texts = [text for one in samples for text in one.get("text", ())]
    assert all(name in str(caught.value) for name in names + texts)
    assert bool(texts) == (family == "unit-tasks") and saved_step(tmp_path) == 1


def test_weights_spoilt_by_a_finite_loss_are_not_saved(root, tmp_path):
    def overflow(runner, batch):
        if runner.iter == 1:
            runner.model.backbone.conv1.weight.register_hook(lambda grad: grad * torch.inf)

    cfg = small_run("fast-rcnn", root)
    with pytest.raises(UserError, match="backbone.conv1.weight is not finite after step 2"):
        train(cfg, tmp_path, At(overflow), default_hooks__checkpoint__seconds=0)
    assert saved_step(tmp_path) == 1
