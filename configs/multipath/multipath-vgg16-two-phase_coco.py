# The towers learn first, and then conv3 to conv5 with them. No switching point was published.
_base_ = "./multipath-vgg16_coco.py"

model = dict(backbone=dict(frozen_stages=2), train_cfg=dict(frozen_trunk_steps=0.25))
find_unused_parameters = True
