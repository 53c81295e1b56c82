# Joint detection and multi-label image classification.
_base_ = "./yolor-tiny_coco.py"

model = dict(task_heads=dict(labels=dict(type="ImageLabelHead", align=dict(operator="add"))))
val_evaluator = [dict(type="FastCocoMetric"), dict(type="ImageLabelMetric")]
test_evaluator = val_evaluator
