# All eight data sets, at a size for a CPU.
_base_ = "./unit-lite_coco.py"

from mmunified.unit import published_tasks, use_tasks

use_tasks(_base_, steps=20_000, **published_tasks())
