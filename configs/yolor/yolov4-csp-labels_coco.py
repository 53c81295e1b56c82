# The paper's JDC row without implicit knowledge: detection and multi-label image classification.
_base_ = "./yolov4-csp_coco.py"

model = dict(
    variant=dict(_delete_=True, name="csp", activation="Mish"),
    task_heads=dict(labels=dict(type="ImageLabelHead", loss_weight=0.02)),
)
val_evaluator = [dict(type="FastCocoMetric"), dict(type="ImageLabelMetric")]
test_evaluator = val_evaluator
