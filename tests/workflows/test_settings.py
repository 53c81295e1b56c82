"""Shipped and stock configs, fitted to a user's data."""

import pytest
from mmengine.hub import get_config

from mmunified.errors import UserError
from mmunified.host.safe_config import config_text, parse_config
from mmunified.workflows.own_data import use_data
from mmunified.workflows.settings import set_size
from models import config


def test_a_run_that_counts_steps_becomes_one_of_epochs(shapes):
    cfg = config("fast_rcnn/fast-rcnn-vgg16_voc0712")
    use_data(cfg, shapes)
    assert cfg.train_cfg.max_epochs == 42  # 2,000 steps, at 48 an epoch
    assert cfg.param_scheduler[0].milestones == [21] and cfg.param_scheduler[0].by_epoch
    assert cfg.train_dataloader.sampler.type == "DefaultSampler"
    assert "metric" not in cfg.default_hooks.checkpoint


def test_the_pyramid_follows_the_size():
    cfg = config("fast_rcnn/fast-rcnn-vgg16-pyramid_voc07")
    set_size(cfg, 250)
    wanted = dict(short_sides=(120, 144, 172, 216, 300), max_long_side=500)
    assert cfg.model.test_cfg.rcnn.pyramid == wanted
    scales = cfg.train_dataloader.dataset.pipeline[3].transforms[0].scales
    assert scales == [(500, side) for side in wanted["short_sides"]]


def test_a_mask_model_needs_masks(shared):
    with pytest.raises(UserError, match="learns masks.*BloodImage"):
        use_data(config("multipath/multipath-lite-mask_coco"), shared / "data/bccd")


def test_a_stored_model_forgets_mmdets_proposal_pickle():
    text = config_text(get_config("mmdet::fast_rcnn/fast-rcnn_r50_fpn_1x_coco.py"))
    assert ".pkl" in text
    assert "proposal_file" not in parse_config(text, ("test_dataloader",)).test_dataloader.dataset
