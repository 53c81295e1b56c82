# Starts from the finished run of unit-no-vectors_coco.py.
_base_ = "./unit-no-vectors_all.py"

load_from = "work_dirs/unit-no-vectors_coco/last.pth"
