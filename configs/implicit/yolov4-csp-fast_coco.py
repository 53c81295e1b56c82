# The baseline of the paper's ablation.
_base_ = "../yolor/yolov4-csp_coco.py"

model = dict(variant=dict(_delete_=True, name="csp-fast", activation="Mish"))
