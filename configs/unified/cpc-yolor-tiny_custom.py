# MMUNIFIED_DATA=folder mim train mmdet configs/unified/cpc-yolor-tiny_custom.py
_base_ = "./cpc-yolor-tiny_coco.py"

from mmunified.workflows.own_data import use_data

use_data(_base_)
