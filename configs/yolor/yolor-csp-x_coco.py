_base_ = "./yolor-csp_coco.py"

model = dict(variant="csp-x")
