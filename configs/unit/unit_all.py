# All eight data sets, with one decoder.
_base_ = "./unit_coco.py"

from mmunified.unit import published_tasks, use_tasks

use_tasks(_base_, steps=500_000, **published_tasks())

train_cfg = dict(idle="step")
