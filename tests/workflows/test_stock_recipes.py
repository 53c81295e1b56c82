"""What `mmunified train` makes of mmdet's own configs."""

from pathlib import Path

import mmdet

from mmunified.workflows import run_config

STOCK = Path(mmdet.__file__).with_name(".mim") / "configs"


def test_detrs_rate_is_scaled_though_its_config_has_no_switch(shapes):
    path = STOCK / "detr/detr_r50_8xb2-150e_coco.py"
    cfg, _ = run_config.new_config(path, shapes, None, None, False, None, 0)
    assert cfg.auto_scale_lr == {"enable": True, "base_batch_size": 16}


def test_yoloxs_batch_sizes_and_last_phase_follow_the_size_and_the_epochs(shapes):
    path = STOCK / "yolox/yolox_s_8xb8-300e_coco.py"
    cfg, data = run_config.new_config(path, shapes, 320, None, False, None, 0)
    run_config.set_epochs(cfg, 20, data)
    assert cfg.model.data_preprocessor.batch_augments[0].random_size_range == (240, 400)
    assert cfg.custom_hooks[0].num_last_epochs == 1
