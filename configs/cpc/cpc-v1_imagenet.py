# The foot of the ladder. docs/cpc.md gives the setting of each step up to CPC v2.
_base_ = "./cpc-resnet161_imagenet.py"

model = dict(
    backbone=dict(variant="resnet101", norm="none"),
    grid=dict(patch=64),
    augment=dict(recipe="v1"),
    head=dict(directions=["down"], num_offsets=4),
)
optim_wrapper = dict(optimizer=dict(lr=2e-4))
