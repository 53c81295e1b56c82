# mmdet's Cascade R-CNN with MultiPath's extractor. Four towers of 64 make the head's 256.
_base_ = "mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mmunified"])

model = dict(
    roi_head=dict(
        bbox_roi_extractor=dict(
            _delete_=True,
            type="MultiPathRoIExtractor",
            featmap_strides=[4, 8, 16, 32],
            in_channels=256,
            out_channels=64,
            rescale=112,  # A block of 256×7×7 then has values of about 1.
        )
    )
)
