# The image pyramid: one of five scales for each training image, and for each proposal at test time.
_base_ = "./fast-rcnn-vgg16_voc07.py"

model = dict(
    test_cfg=dict(
        rcnn=dict(pyramid=dict(short_sides=(480, 576, 688, 864, 1200), max_long_side=2000))
    )
)

train_pipeline = _base_.train_pipeline
train_pipeline[3].transforms[0] = dict(
    type="RandomChoiceResize",
    scales=[(2000, 480), (2000, 576), (2000, 688), (2000, 864), (2000, 1200)],
    keep_ratio=True,
)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
