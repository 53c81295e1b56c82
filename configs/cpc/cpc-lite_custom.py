# MMUNIFIED_DATA=folder mim train mmdet configs/cpc/cpc-lite_custom.py
_base_ = "./cpc-lite_cifar10.py"

from mmunified.workflows.pretraining import use_images

use_images(_base_)
