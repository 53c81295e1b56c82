# The published recipe at 1280 pixels: 8 GPUs with 8 images each.
_base_ = "./yolor-csp_coco.py"

model = dict(variant="p6", bbox_head=dict(loss=dict(obj=1.0, cls=0.5)))
sync_bn = "torch"

test_pipeline = _base_.test_pipeline
test_pipeline[2].update(size=1280)
tta_pipeline = test_pipeline
train_dataloader = dict(dataset=dict(size=1280, scale=0.5, translate=0.5))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
