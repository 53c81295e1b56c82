# Detection alone, as published: 150,000 steps of 64 images, which are 81 epochs of COCO.
_base_ = ["../_base_/runtime.py", "../_base_/coco.py"]

model = dict(
    type="UniT",
    data_preprocessor=dict(
        type="UniTDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(
        type="UniTResNet",
        depth=50,
        dilated=True,
        frozen_stages=1,
        norm_cfg=dict(type="BN", requires_grad=False),
        norm_eval=True,
        init_cfg=dict(type="Pretrained", checkpoint="hf://facebook/detr-resnet-50"),
    ),
    image_encoder=dict(width=256, layers=6, heads=8, hidden=2048, dropout=0.1, skip=True),
    text_encoder=dict(name="google-bert/bert-base-uncased"),  # built only for a task with text
    decoder=dict(width=768, layers=6, heads=8, hidden=2048, dropout=0.1),
    shared_decoder=True,
    task_vectors=True,
    tasks=dict(detection=dict(queries=100, head=dict(type="UniTDetectionHead", num_classes=80))),
)
# What `use_tasks` gives further tasks. Those that detect take the settings above.
task_defaults = dict(
    answers=dict(queries=25, head=dict(type="UniTAnswerHead")), text_batch_size=None
)

loading = [
    dict(type="LoadImageFromFile", color_type=3),  # OpenCV's flags for colour at any bit depth
    dict(type="ToEightBit"),
]
any_size = dict(
    type="RandomChoiceResize",
    resize_type="UniTResize",
    scales=[(side, 1333) for side in range(480, 801, 32)],
)
cropping = [
    dict(
        type="RandomChoiceResize",
        resize_type="UniTResize",
        scales=[(side, 10_000) for side in (400, 500, 600)],
    ),
    dict(
        type="RandomCrop",
        crop_type="absolute_range",
        crop_size=(384, 600),
        allow_negative_crop=True,
    ),
]
train_pipeline = [
    *loading,
    dict(type="LoadAnnotations"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomChoice", transforms=[[any_size], [*cropping, any_size]]),
    dict(type="PackDetInputs", meta_keys=("img_path", "img_shape")),
]
test_pipeline = [
    *loading,
    dict(type="UniTResize", scale=(800, 1333)),
    dict(type="LoadAnnotations"),
    dict(
        type="PackDetInputs",
        meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances"),
    ),
]
del loading, any_size, cropping

train_dataloader = dict(num_workers=4, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(batch_size=2, num_workers=4, dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=81, val_interval=5)
optim_wrapper = dict(
    type="MixedPrecisionOptimWrapper",
    optimizer=dict(type="AdamW", lr=5e-5, weight_decay=1e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.2))),
    clip_grad=dict(max_norm=0.1),
)
param_scheduler = []  # The schedule hook sets the rate.
default_hooks = dict(
    schedule=dict(type="UniTScheduleHook", warmup_steps=2000),
    fine_tune=dict(type="UniTTaskHook"),
    checkpoint=dict(seconds=600),  # last.pth can be over 2 GB.
)
auto_scale_lr = dict(enable=False, base_batch_size=64)
