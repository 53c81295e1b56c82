# mmdet's Mask R-CNN with MultiPath's integral loss.
_base_ = "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mmunified"])

model = dict(roi_head=dict(bbox_head=dict(type="IntegralBBoxHead")))
