# MMUNIFIED_DATA=folder mim train mmdet configs/yolor/yolor-resnet18_custom.py
_base_ = "./yolor-resnet18_coco.py"

from mmunified.workflows.own_data import use_data

use_data(_base_)
