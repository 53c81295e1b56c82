# mmdet's Cascade R-CNN with MultiPath's integral loss. A stage's thresholds start at its own IoU.
# The stages' logits are averaged, so each needs as many classifiers.
_base_ = "mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mmunified"])

heads = _base_.model.roi_head.bbox_head
heads[0].update(type="IntegralBBoxHead", thresholds=(0.5, 0.55, 0.6, 0.65, 0.7, 0.75))
heads[1].update(type="IntegralBBoxHead", thresholds=(0.6, 0.64, 0.68, 0.72, 0.76, 0.8))
heads[2].update(type="IntegralBBoxHead", thresholds=(0.7, 0.73, 0.76, 0.79, 0.82, 0.85))
model = dict(roi_head=dict(bbox_head=heads))
