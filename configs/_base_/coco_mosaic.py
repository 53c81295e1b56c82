# COCO at 640 pixels, with YOLOR's augmentation.
_base_ = "./coco.py"

train_pipeline = [
    dict(type="RandomHSVGain", hue=0.015, saturation=0.7, value=0.4),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs", meta_keys=("img_path", "mixed_paths", "img_shape")),
]
test_pipeline = [
    dict(type="LoadImageFromFile", color_type=3),  # OpenCV's flags for colour at any bit depth
    dict(type="ToEightBit"),
    dict(type="ResizeLongSide", size=640),
    dict(type="LoadAnnotations"),
    dict(
        type="PackDetInputs",
        meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances"),
    ),
]
tta_pipeline = test_pipeline

train_dataloader = dict(
    batch_size=8,
    num_workers=8,
    dataset=dict(
        _delete_=True,
        type="MosaicDataset",
        dataset=_base_.train_dataloader.dataset,
        size=640,
        tiles=4,
        scale=0.9,
        translate=0.1,
        mixup=0.0,
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(batch_size=8, num_workers=4, dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
