# MMUNIFIED_DATA=folder mim train mmdet configs/unit/unit-detr_custom.py
_base_ = "./unit-detr_coco.py"

from mmunified.workflows.own_data import use_data

use_data(_base_)
