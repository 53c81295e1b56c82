# Sized for a CPU: images of 32 pixels, and a 3×3 grid.
_base_ = "./cpc-resnet161_imagenet.py"

model = dict(
    backbone=dict(variant="lite"),
    grid=dict(span=32, patch=16),
    head=dict(context_width=64, context_blocks=1),
    probe_cfg=dict(_delete_=True),
)

test_pipeline = _base_.test_pipeline
test_pipeline[2].update(scale=(32, 32))
train_dataloader = dict(batch_size=64, dataset=dict(size=32, dataset=dict(source="data/cifar10")))
val_dataloader = dict(batch_size=64, dataset=dict(source="data/cifar10", pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=40, val_interval=4)
# Unless max_epochs is changed, a small folder of your own gets more epochs.
default_length = dict(epochs=40, min_steps=1000)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="MuonAdamW", lr=0.008, weight_decay=0.05), clip_grad=None
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", eta_min_ratio=0.01, convert_to_iter_based=True),
]
default_hooks = dict(ema=dict(horizon=0.05))
