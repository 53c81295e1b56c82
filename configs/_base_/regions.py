# Data for Fast R-CNN and MultiPath. Give a data set a proposal_file to use its proposals.
_base_ = "./coco.py"

train_pipeline = [
    dict(type="LoadImageFromFile", color_type=3),  # OpenCV's flags for colour at any bit depth
    dict(type="ToEightBit"),
    dict(type="LoadAnnotations"),
    dict(
        type="WithProposals",
        max_proposals=2000,
        transforms=[
            dict(type="ResizeWithin", scale=(1000, 600)),
            dict(type="RandomFlip", prob=0.5),
        ],
    ),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile", color_type=3),
    dict(type="ToEightBit"),
    dict(
        type="WithProposals",
        max_proposals=2000,
        transforms=[dict(type="ResizeWithin", scale=(1000, 600))],
    ),
    dict(type="LoadAnnotations"),
    dict(
        type="PackDetInputs",
        meta_keys=(
            *("img_id", "img_path", "ori_shape", "img_shape", "scale_factor"),
            *("instances", "proposal_masks"),
        ),
    ),
]
tta_pipeline = test_pipeline

train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
