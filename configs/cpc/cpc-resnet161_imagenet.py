# CPC v2 as published: 16 images on each of 32 devices.
_base_ = "../_base_/runtime.py"

model = dict(
    type="CPC",
    data_preprocessor=dict(
        type="ImgDataPreprocessor", mean=[0, 0, 0], std=[255, 255, 255], bgr_to_rgb=True
    ),
    backbone=dict(type="CPCResNet", variant="resnet161", norm="layer"),
    grid=dict(span=260, patch=80),
    augment=dict(recipe="v2"),
    head=dict(directions=["down", "up", "right", "left"], num_offsets=1, gather=False),
    probe_cfg=dict(blocks=11, bottleneck=1024, learning_rate=0.001, batch_size=32, steps=10000),
)

test_pipeline = [
    dict(type="LoadImageFromFile", color_type=3),  # OpenCV's flags for colour at any bit depth
    dict(type="ToEightBit"),
    dict(type="Resize", scale=(300, 300), keep_ratio=False, interpolation="area"),
    dict(type="PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "img_shape")),
]
train_dataloader = dict(
    batch_size=16,
    num_workers=8,
    persistent_workers=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="ResizedDataset",
        size=300,
        dataset=dict(type="ImageFolderDataset", source="data/imagenet", split="train"),
    ),
)
val_dataloader = dict(
    batch_size=16,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="ImageFolderDataset",
        source="data/imagenet",
        split="val",
        limit=1000,
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="CPCMetric")
test_evaluator = val_evaluator
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=200, val_interval=10)
optim_wrapper = dict(
    type="MixedPrecisionOptimWrapper",
    constructor="GroupedOptimWrapperConstructor",
    optimizer=dict(type="Adam", lr=4e-4, betas=(0.8, 0.999), eps=1e-8),
    clip_grad=dict(max_norm=0.01),
)
param_scheduler = []
default_hooks = dict(
    checkpoint=dict(metric="cpc/accuracy"),
    ema=dict(type="RampedEMAHook", decay=0.9999, ramp=2000),  # Polyak averaging
)
