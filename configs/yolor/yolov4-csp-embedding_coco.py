# The paper's JDE row without implicit knowledge: detection and feature embedding.
_base_ = "./yolov4-csp_coco.py"

model = dict(
    variant=dict(_delete_=True, name="csp", activation="Mish"),
    task_heads=dict(embedding=dict(type="EmbeddingHead", loss_weight=0.02)),
)
val_evaluator = [dict(type="FastCocoMetric"), dict(type="EmbeddingMetric")]
test_evaluator = val_evaluator
