# An ImageNet backbone from timm under yolor-tiny's neck. Any timm name works.
_base_ = "./yolor-tiny_coco.py"

model = dict(
    backbone=dict(
        type="TimmBackbone", model_name="resnet18.a1_in1k", init_cfg=dict(type="Pretrained")
    )
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.25))))
