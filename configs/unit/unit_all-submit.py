# For `mim test`: writes a submission file for each test split.
_base_ = "./unit_coco.py"

from mmunified.unit import published_tasks, use_tasks

use_tasks(_base_, steps=500_000, **published_tasks(submit=True))

test_evaluator = dict(outfile_dir="submissions")
