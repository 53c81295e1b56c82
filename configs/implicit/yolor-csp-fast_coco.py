_base_ = "./yolov4-csp-fast_coco.py"

model = dict(bbox_head=dict(align=dict(operator="add"), refine=dict(operator="multiply")))
