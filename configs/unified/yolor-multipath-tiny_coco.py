# yolor-tiny's detections as proposals for a MultiPath stage. Both stages have implicit knowledge.
_base_ = "../yolor/yolor-tiny_coco.py"

model = dict(
    type="YOLORMultiPath",
    roi_channels=48,
    proposals=150,
    roi_head=dict(
        type="RegionRoIHead",
        bbox_roi_extractor=dict(
            type="MultiPathRoIExtractor", out_channels=16, regression_region=1.5, rescale=48
        ),
        bbox_head=dict(
            type="ImplicitHead",
            wraps=dict(type="IntegralBBoxHead"),
            refine=dict(operator="multiply"),
            fc_out_channels=128,
            loss_bbox=dict(type="SmoothL1Loss", beta=0.1),
        ),
        train_cfg=dict(
            assigner=dict(
                type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False
            ),
            sampler=dict(type="RandomSampler", num=32, pos_fraction=0.5),
            pos_weight=-1,
        ),
    ),
)
