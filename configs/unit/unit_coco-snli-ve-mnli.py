# The mix of the paper's ablations.
_base_ = "./unit_coco.py"

from mmunified.unit import published_tasks, use_tasks

use_tasks(_base_, steps=500_000, **published_tasks(coco=0.3, snli_ve=0.5, mnli=0.2))
