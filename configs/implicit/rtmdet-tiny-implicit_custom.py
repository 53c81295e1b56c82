# MMUNIFIED_DATA=folder mim train mmdet configs/implicit/rtmdet-tiny-implicit_custom.py
_base_ = "./rtmdet-tiny-implicit_coco.py"

from mmunified.workflows.own_data import use_data

use_data(_base_)
