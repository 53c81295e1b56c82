# Joint detection and feature embedding.
_base_ = "./yolor-tiny_coco.py"

model = dict(task_heads=dict(embedding=dict(type="EmbeddingHead", align=dict(operator="add"))))
val_evaluator = [dict(type="FastCocoMetric"), dict(type="EmbeddingMetric")]
test_evaluator = val_evaluator
