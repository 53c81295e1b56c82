# MMUNIFIED_DATA=folder mim train mmdet configs/unified/yolor-multipath-tiny_custom.py
_base_ = "./yolor-multipath-tiny_coco.py"

from mmunified.workflows.own_data import use_data

use_data(_base_)
