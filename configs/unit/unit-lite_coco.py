# Sized for a CPU and a few hundred images.
_base_ = "./unit_coco.py"

model = dict(
    data_preprocessor=dict(pad_size_divisor=16),
    backbone=dict(
        depth=18,
        num_stages=3,
        dilated=False,
        norm_cfg=dict(requires_grad=True),
        norm_eval=False,
        init_cfg=dict(checkpoint="hf://timm/resnet18.a1_in1k"),
    ),
    image_encoder=dict(width=128, layers=1, heads=4, hidden=256, dropout=0.0),
    text_encoder=dict(name="google/bert_uncased_L-2_H-128_A-2"),
    decoder=dict(width=128, layers=2, heads=4, hidden=256, dropout=0.0),
    tasks=dict(detection=dict(queries="cells", head=dict(no_object_weight=0.3))),
)
task_defaults = dict(answers=dict(queries=2, from_text=True), text_batch_size=32)

train_pipeline = [
    *_base_.train_pipeline[:4],
    dict(type="RandomResize", resize_type="UniTResize", scale=(256, 256), ratio_range=(0.8, 1.3)),
    dict(type="RandomCrop", crop_size=(192, 192), allow_negative_crop=True),
    dict(type="RandomHSVGain", hue=0.015, saturation=0.3, value=0.2),
    _base_.train_pipeline[-1],
]
test_pipeline = _base_.test_pipeline
test_pipeline[2].update(scale=(256, 256))
train_dataloader = dict(batch_size=4, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(batch_size=8, dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=30, val_interval=3)
# Unless max_epochs is changed, a very small set of your own gets more epochs.
default_length = dict(epochs=30, min_steps=1500)
optim_wrapper = dict(
    constructor="GroupedOptimWrapperConstructor",
    optimizer=dict(type="MuonAdamW", lr=0.004, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=1.0), bert=dict(lr_mult=0.075))),
    clip_grad=dict(max_norm=1.0),
)
default_hooks = dict(schedule=dict(warmup_steps=50), checkpoint=dict(seconds=20))
auto_scale_lr = dict(base_batch_size=4)
