# Instance segmentation without mask proposals: mmdet's mask head on skip-pooled features.
_base_ = "./multipath-lite_coco.py"

model = dict(
    roi_head=dict(
        mask_roi_extractor=dict(
            type="MultiPathRoIExtractor",
            featmap_strides=[4, 8, 16],
            in_channels=64,
            out_channels=64,
            regions=(1,),
            rescale=112,
            roi_layer=dict(type="RoIAlign", output_size=14, sampling_ratio=1),
        ),
        mask_head=dict(
            type="FCNMaskHead", num_convs=2, in_channels=64, conv_out_channels=64, num_classes=80
        ),
    ),
    train_cfg=dict(rcnn=dict(mask_size=28)),
    test_cfg=dict(rcnn=dict(mask_thr_binary=0.5)),
)

train_pipeline = _base_.train_pipeline
train_pipeline[2].update(with_mask=True)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
