# facebook/detr-resnet-50 as a UniT, with a recipe to fine-tune it once it is converted.
_base_ = "./unit_coco.py"

model = dict(
    backbone=dict(dilated=False),
    image_encoder=dict(skip=False),
    decoder=dict(width=256),
    task_vectors=False,
)

train_cfg = dict(max_epochs=20, val_interval=2)
default_length = dict(epochs=20, min_steps=1000)
optim_wrapper = dict(
    constructor="GroupedOptimWrapperConstructor",
    optimizer=dict(type="MuonAdamW", lr=2e-4),
    paramwise_cfg=dict(
        custom_keys=dict(
            backbone=dict(lr_mult=0.5), fc_cls=dict(lr_mult=20), bert=dict(lr_mult=0.25)
        )
    ),
)
default_hooks = dict(schedule=dict(warmup_steps=50), checkpoint=dict(seconds=120))
auto_scale_lr = dict(base_batch_size=2)
