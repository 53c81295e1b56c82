_base_ = "./unit_coco.py"

model = dict(task_vectors=False)
