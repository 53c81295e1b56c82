_base_ = "./yolor-p6_coco.py"

model = dict(variant="d6")
