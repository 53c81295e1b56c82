# The baseline, without implicit knowledge, and the published recipe at 640 pixels.
_base_ = ["../_base_/runtime.py", "../_base_/coco_mosaic.py"]

model = dict(
    type="YOLOR",
    variant="csp",
    data_preprocessor=dict(
        type="DetDataPreprocessor", mean=[0, 0, 0], std=[255, 255, 255], bgr_to_rgb=True
    ),
    backbone=dict(type="YOLORBackbone"),
    neck=dict(type="YOLORNeck"),
    bbox_head=dict(
        type="YOLORHead",
        num_classes=80,
        loss=dict(type="YOLORLoss", box=0.05, obj=0.7, cls=0.3),
    ),
    train_cfg=dict(assigner=dict(type="YOLORAssigner")),
    test_cfg=dict(
        score_thr=0.001, nms=dict(type="nms", iou_threshold=0.65), max_per_img=300, pad_to=64
    ),
)
tta_model = dict(type="YOLORTestAugmentation", views=[(1.0, False), (0.83, True), (0.67, False)])

train_dataloader = dict(collate_fn=dict(type="stacking_collate"))
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=300, val_interval=10)
optim_wrapper = dict(
    type="MixedPrecisionOptimWrapper",
    constructor="GroupedOptimWrapperConstructor",
    optimizer=dict(type="SGD", lr=0.01, momentum=0.937, nesterov=True, weight_decay=5e-4),
)
param_scheduler = []  # The schedule hook sets the rate.
default_hooks = dict(
    schedule=dict(type="YOLORScheduleHook", final_ratio=0.2, nominal_batch=64),
    ema=dict(type="RampedEMAHook", decay=0.9999, ramp=2000),
)
auto_scale_lr = dict(enable=False, base_batch_size=64)
