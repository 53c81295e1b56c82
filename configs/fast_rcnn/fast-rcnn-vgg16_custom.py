# MMUNIFIED_DATA=folder mim train mmdet configs/fast_rcnn/fast-rcnn-vgg16_custom.py
_base_ = "./fast-rcnn-vgg16_coco.py"

from mmunified.workflows.own_data import use_data

use_data(_base_)
