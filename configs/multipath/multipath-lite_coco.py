# Sized for a CPU and a few hundred images: three stages of a ResNet-18, and narrow towers.
_base_ = "./multipath-vgg16_coco.py"

model = dict(
    data_preprocessor=dict(mean=[0, 0, 0], std=[255, 255, 255]),
    test_dtype="float32",  # On a small set, bfloat16 moves AP by up to 0.005 either way.
    backbone=dict(
        _delete_=True,
        type="TimmBackbone",
        model_name="resnet18.a1_in1k",
        out_indices=(1, 2, 3),
        finest_stride=4,
        frozen_stages=1,
        init_cfg=dict(type="Pretrained"),
    ),
    neck=dict(
        type="ChannelMapper",
        in_channels=[64, 128, 256],
        out_channels=64,
        kernel_size=1,
        norm_cfg=dict(type="BN"),
    ),
    rpn_head=dict(
        in_channels=64,
        feat_channels=64,
        anchor_generator=dict(scales=[2, 5, 12], strides=[8, 16]),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(in_channels=64, out_channels=16, rescale=56),
        bbox_head=dict(fc_out_channels=128, dropout=0.0, loss_bbox=dict(beta=0.1), init_cfg=None),
    ),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=500, max_per_img=300),
        rcnn=dict(
            assigner=dict(neg_iou_thr=0.5),
            sampler=dict(pos_fraction=0.5),
            one_threshold_per_batch=False,
        ),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=500, max_per_img=150),
        rcnn=dict(score_thr=0.001, nms=dict(iou_threshold=0.5)),
    ),
)

train_pipeline = _base_.train_pipeline
train_pipeline[3].transforms[0].update(scale=(320, 320), interpolation="area")
test_pipeline = _base_.test_pipeline
test_pipeline[2].transforms[0].update(scale=(320, 320), interpolation="area")
tta_pipeline = test_pipeline
train_dataloader = dict(sampler=dict(type="DefaultSampler"), dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(_delete_=True, type="EpochBasedTrainLoop", max_epochs=12, val_interval=2)
default_length = dict(epochs=12, min_steps=600)
optim_wrapper = dict(
    constructor="GroupedOptimWrapperConstructor",
    optimizer=dict(_delete_=True, type="MuonAdamW", lr=0.006, weight_decay=0.05),
    paramwise_cfg=dict(_delete_=True, custom_keys=dict(backbone=dict(lr_mult=0.25))),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", eta_min_ratio=0.02, end=12, convert_to_iter_based=True),
]
default_hooks = dict(logger=dict(log_metric_by_epoch=True), checkpoint=dict(seconds=20))
log_processor = dict(by_epoch=True)
