# MMUNIFIED_DATA=folder mim train mmdet configs/multipath/multipath-lite_custom.py
_base_ = "./multipath-lite_coco.py"

from mmunified.workflows.own_data import use_data

use_data(_base_)
