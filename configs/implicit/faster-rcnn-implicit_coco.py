_base_ = "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mmunified"])

model = dict(
    neck=dict(type="ImplicitNeck", wraps=dict(type="FPN"), align=dict(operator="add")),
    rpn_head=dict(
        type="ImplicitHead", wraps=dict(type="RPNHead"), refine=dict(operator="multiply")
    ),
    roi_head=dict(
        bbox_head=dict(
            type="ImplicitHead",
            wraps=dict(type="Shared2FCBBoxHead"),
            refine=dict(operator="multiply"),
        )
    ),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(implicit=dict(decay_mult=0.0))))
