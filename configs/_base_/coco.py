# Loaders and metric for COCO in data/coco. What inherits this gives each data set its pipeline.
train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    persistent_workers=True,
    pin_memory=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    collate_fn=dict(type="quick_collate"),
    dataset=dict(type="FolderDataset", source="data/coco", split="train"),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=2,
    persistent_workers=True,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="FolderDataset", source="data/coco", split="val", test_mode=True),
)
test_dataloader = val_dataloader

val_evaluator = dict(type="FastCocoMetric")
test_evaluator = val_evaluator
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
