# Sized for a CPU and a few hundred images.
_base_ = "./yolor-csp_coco.py"

model = dict(
    variant="tiny",
    bbox_head=dict(loss=dict(box=5.0, obj=1.0, cls=1.0, average="positives")),
    train_cfg=dict(assigner=dict(type="YOLORSimOTAAssigner")),
    test_cfg=dict(pad_to=32),
    test_dtype="float32",  # So small a network gains little from bfloat16.
)

test_pipeline = _base_.test_pipeline
test_pipeline[2].update(size=320)
tta_pipeline = test_pipeline
train_dataloader = dict(
    dataset=dict(size=320, scale=0.5, mix_batches=True, final=dict(share=0.2, tiles=1, scale=0.2))
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=60, val_interval=5)
# Unless max_epochs is changed, a very small set of your own gets more epochs.
default_length = dict(epochs=60, min_steps=1500)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="MuonAdamW", lr=0.012, weight_decay=0.05))
default_hooks = dict(
    schedule=dict(
        final_ratio=0.02, by_epoch=False, warmup_steps=100, warmup_bias_ratio=0, nominal_batch=None
    ),
    ema=dict(horizon=0.05),
)
auto_scale_lr = dict(base_batch_size=8)
