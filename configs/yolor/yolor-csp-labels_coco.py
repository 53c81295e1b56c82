# The paper's JDC row with implicit knowledge: a vector is added in each branch.
_base_ = "./yolov4-csp-labels_coco.py"

model = dict(
    bbox_head=dict(align=dict(operator="add")),
    task_heads=dict(labels=dict(align=dict(operator="add"))),
)
