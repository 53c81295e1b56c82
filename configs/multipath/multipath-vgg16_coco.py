# MultiPath's released COCO recipe, which keeps the trunk frozen.
_base_ = "../fast_rcnn/fast-rcnn-vgg16_coco.py"

model = dict(
    backbone=dict(out_indices=(2, 3, 4), frozen_stages=5),
    roi_head=dict(
        bbox_roi_extractor=dict(
            type="MultiPathRoIExtractor",
            featmap_strides=[4, 8, 16],
            in_channels=[256, 512, 512],
            regions=(1, 1.5, 2, 4),
            skip=True,
            regression_region=1.5,
        ),
        bbox_head=dict(type="IntegralBBoxHead"),
    ),
    train_cfg=dict(rcnn=dict(assigner=dict(ignore_iof_thr=0.7), one_threshold_per_batch=True)),
)
tta_model = dict(fractional_pooling=4)

train_pipeline = _base_.train_pipeline
train_pipeline[3].update(max_proposals=1000)
train_pipeline[3].transforms[0].update(scale=(1000, 800))
test_pipeline = _base_.test_pipeline
test_pipeline[2].update(max_proposals=400)
test_pipeline[2].transforms[0].update(scale=(1000, 800))
tta_pipeline = test_pipeline
train_dataloader = dict(batch_size=4, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(max_iters=320_000, val_interval=32_000)
optim_wrapper = dict(optimizer=dict(weight_decay=0), paramwise_cfg=None)
param_scheduler = [dict(type="MultiStepLR", by_epoch=False, milestones=[280_000], gamma=0.1)]
default_hooks = dict(target_statistics=dict(per_class=False, images=1000))
