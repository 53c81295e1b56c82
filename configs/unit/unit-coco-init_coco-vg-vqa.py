# Starts from the finished run of unit_coco.py.
_base_ = "./unit_coco-vg-vqa.py"

load_from = "work_dirs/unit_coco/last.pth"
