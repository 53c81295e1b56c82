# Fast R-CNN as published. The RPN is ours, and serves wherever there is no proposal file.
_base_ = ["../_base_/runtime.py", "../_base_/regions.py"]

model = dict(
    type="RegionDetector",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(type="VGG16", frozen_stages=2, init_cfg=dict(type="Pretrained")),
    rpn_head=dict(
        type="RPNHead",
        in_channels=512,
        feat_channels=512,
        anchor_generator=dict(
            type="AnchorGenerator", scales=[2, 4, 8, 16, 32], ratios=[0.5, 1, 2], strides=[16]
        ),
        loss_bbox=dict(type="L1Loss"),
    ),
    roi_head=dict(
        type="RegionRoIHead",
        bbox_roi_extractor=dict(
            type="FastRCNNRoIExtractor", featmap_strides=[16], out_channels=512
        ),
        bbox_head=dict(
            type="FastRCNNBBoxHead",
            num_classes=80,
            fc_out_channels=4096,
            dropout=0.5,
            loss_cls=dict(type="CrossEntropyLoss", loss_weight=1.0),
            loss_bbox=dict(type="SmoothL1Loss", beta=1.0, loss_weight=1.0),
            init_cfg=dict(type="Pretrained"),
        ),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3),
            sampler=dict(
                type="RandomSampler", num=256, pos_fraction=0.5, add_gt_as_proposals=False
            ),
            allowed_border=-1,
            pos_weight=-1,
        ),
        rpn_proposal=dict(
            nms_pre=6000, nms=dict(type="nms", iou_threshold=0.7), max_per_img=2000, min_bbox_size=0
        ),
        rcnn=dict(
            assigner=dict(
                type="MaxIoUAssigner",
                pos_iou_thr=0.5,
                neg_iou_thr=(0.1, 0.5),
                match_low_quality=False,
            ),
            sampler=dict(type="RandomSampler", num=64, pos_fraction=0.25),
            pos_weight=-1,
        ),
    ),
    test_cfg=dict(
        rpn=dict(
            nms_pre=3000, nms=dict(type="nms", iou_threshold=0.7), max_per_img=400, min_bbox_size=0
        ),
        rcnn=dict(score_thr=0, nms=dict(type="nms", iou_threshold=0.3), max_per_img=100),
    ),
)
tta_model = dict(type="RegionTestAugmentation", flip=True)

train_dataloader = dict(sampler=dict(type="InfiniteSampler"))
train_cfg = dict(type="IterBasedTrainLoop", max_iters=240_000, val_interval=24_000)
optim_wrapper = dict(
    type="MixedPrecisionOptimWrapper",
    optimizer=dict(type="SGD", lr=0.001, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(bias_lr_mult=2, bias_decay_mult=0),
)
param_scheduler = [dict(type="MultiStepLR", by_epoch=False, milestones=[180_000], gamma=0.1)]
default_hooks = dict(
    logger=dict(log_metric_by_epoch=False),
    checkpoint=dict(seconds=600),
    target_statistics=dict(type="TargetStatisticsHook", per_class=True),
)
log_processor = dict(by_epoch=False)
# On your own data, the run lasts as many epochs as the one on VOC.
default_length = dict(epochs=16, min_steps=2000)
