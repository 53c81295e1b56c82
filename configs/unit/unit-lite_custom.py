# MMUNIFIED_DATA=folder mim train mmdet configs/unit/unit-lite_custom.py
_base_ = "./unit-lite_coco.py"

from mmunified.workflows.own_data import use_data

use_data(_base_)
