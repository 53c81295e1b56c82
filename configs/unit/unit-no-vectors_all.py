_base_ = "./unit_all.py"

model = dict(task_vectors=False)
