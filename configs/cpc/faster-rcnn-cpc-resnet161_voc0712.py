# The paper's transfer to detection. It gives no schedule or RoI head, so these are mmdet's.
_base_ = [
    "mmdet::_base_/models/faster-rcnn_r50-caffe-dc5.py",
    "mmdet::_base_/datasets/voc0712.py",
    "../_base_/runtime.py",
]

model = dict(
    data_preprocessor=dict(
        mean=[0, 0, 0], std=[255, 255, 255], bgr_to_rgb=True, pad_size_divisor=16
    ),
    backbone=dict(
        _delete_=True,
        type="CPCResNet",
        variant="resnet161",
        init_cfg=dict(
            type="Pretrained",
            checkpoint="work_dirs/cpc-resnet161_imagenet/best.pth",
            prefix="backbone",
        ),
    ),
    neck=dict(type="ChannelMapper", in_channels=[4096], out_channels=1024, kernel_size=1),
    rpn_head=dict(in_channels=1024, feat_channels=1024),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=1024),
        bbox_head=dict(in_channels=1024, num_classes=20),
    ),
)

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=4, val_interval=1)  # each of 3 passes
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
optim_wrapper = dict(
    type="OptimWrapper", optimizer=dict(type="SGD", lr=0.01, momentum=0.9, weight_decay=1e-4)
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=500),
    dict(type="MultiStepLR", milestones=[3], gamma=0.1),
]
default_hooks = dict(checkpoint=dict(metric="pascal_voc/mAP"))
auto_scale_lr = dict(enable=False, base_batch_size=16)
