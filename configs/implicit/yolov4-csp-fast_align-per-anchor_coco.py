_base_ = "./yolov4-csp-fast_coco.py"

model = dict(bbox_head=dict(align=dict(operator="multiply", per_anchor=True)))
