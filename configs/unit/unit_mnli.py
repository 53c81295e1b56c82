# MNLI alone. The paper's number of steps is not known to us.
_base_ = "./unit_coco.py"

from mmunified.unit import published_tasks, use_tasks

use_tasks(_base_, steps=50_000, **published_tasks(mnli=1))
