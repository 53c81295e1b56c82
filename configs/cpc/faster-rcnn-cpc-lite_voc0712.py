# A detector for cpc-lite's encoder, sized for a CPU.
_base_ = "./faster-rcnn-cpc-resnet161_voc0712.py"

model = dict(
    backbone=dict(variant="lite", init_cfg=None),  # Give the encoder as --weights or load_from.
    neck=dict(in_channels=[256], out_channels=64),
    rpn_head=dict(
        in_channels=64,
        feat_channels=64,
        anchor_generator=dict(scales=[2, 4, 8, 16], strides=[8]),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(
            out_channels=64, featmap_strides=[8], roi_layer=dict(output_size=5, sampling_ratio=1)
        ),
        bbox_head=dict(in_channels=64, roi_feat_size=5, fc_out_channels=256),
    ),
    train_cfg=dict(
        rpn=dict(allowed_border=-1),
        rpn_proposal=dict(nms_pre=600, max_per_img=300),
        rcnn=dict(sampler=dict(num=128)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=600, max_per_img=200)),
)

train_pipeline = _base_.train_pipeline
train_pipeline[2].update(scale=(320, 320))
test_pipeline = _base_.test_pipeline
test_pipeline[1].update(scale=(320, 320))
for part in _base_.train_dataloader.dataset.dataset.datasets:
    part.update(pipeline=train_pipeline)
del part
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(
    type="MixedPrecisionOptimWrapper",
    constructor="GroupedOptimWrapperConstructor",
    optimizer=dict(_delete_=True, type="MuonAdamW", lr=0.003, weight_decay=0.05),
)
auto_scale_lr = dict(base_batch_size=2)
