_base_ = "./yolov4-csp_coco.py"

model = dict(
    bbox_head=dict(
        align=dict(operator="add", modelling="vector"),
        refine=dict(operator="multiply", modelling="vector"),
    )
)
