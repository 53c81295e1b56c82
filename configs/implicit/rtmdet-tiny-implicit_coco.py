_base_ = "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"
custom_imports = dict(imports=["mmunified"])

model = dict(
    neck=dict(type="ImplicitNeck", wraps=dict(type="CSPNeXtPAFPN"), align=dict(operator="add")),
    bbox_head=dict(
        type="ImplicitHead", wraps=dict(type="RTMDetSepBNHead"), refine=dict(operator="multiply")
    ),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(implicit=dict(decay_mult=0.0))))
