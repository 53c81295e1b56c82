# Starts from the finished run of unit_coco.py.
_base_ = "./unit-separate_all.py"

load_from = "work_dirs/unit_coco/last.pth"
