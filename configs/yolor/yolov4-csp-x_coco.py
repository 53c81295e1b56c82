_base_ = "./yolov4-csp_coco.py"

model = dict(variant="csp-x")
