_base_ = "mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py"
custom_imports = dict(imports=["mmunified"])

model = dict(
    neck=dict(type="ImplicitNeck", wraps=dict(type="FPN"), align=dict(operator="add")),
    bbox_head=dict(
        type="ImplicitHead", wraps=dict(type="FCOSHead"), refine=dict(operator="multiply")
    ),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(implicit=dict(decay_mult=0.0))))
