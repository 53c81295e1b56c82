# VOC 2007 trainval and test. Difficult objects are ignored in both.
_base_ = "./fast-rcnn-vgg16_coco.py"

model = dict(roi_head=dict(bbox_head=dict(num_classes=20)))

train_dataloader = dict(dataset=dict(source="data/VOCdevkit/VOC2007", split="trainval"))
val_dataloader = dict(dataset=dict(source="data/VOCdevkit/VOC2007", split="test"))
test_dataloader = val_dataloader
val_evaluator = dict(type="VOCMetric", eval_mode="11points")
test_evaluator = val_evaluator

# Validated only at the end, so that the test set chooses nothing.
train_cfg = dict(max_iters=40_000, val_interval=40_000)
param_scheduler = [dict(type="MultiStepLR", by_epoch=False, milestones=[30_000], gamma=0.1)]
default_hooks = dict(checkpoint=dict(metric="pascal_voc/mAP"))
