# COCO, Visual Genome and VQAv2, with one decoder.
_base_ = "./unit_coco.py"

from mmunified.unit import published_tasks, use_tasks

use_tasks(_base_, steps=450_000, **published_tasks(coco=1, vg=1, vqa=1))
