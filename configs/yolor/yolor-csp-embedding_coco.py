# The paper's JDE row with implicit knowledge: a vector is added in each branch.
_base_ = "./yolov4-csp-embedding_coco.py"

model = dict(
    bbox_head=dict(align=dict(operator="add")),
    task_heads=dict(embedding=dict(align=dict(operator="add"))),
)
