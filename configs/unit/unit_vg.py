# Visual Genome alone.
_base_ = "./unit_coco.py"

from mmunified.unit import published_tasks, use_tasks

use_tasks(_base_, steps=150_000, **published_tasks(vg=1))
