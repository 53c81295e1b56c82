# VOC 2007 and 2012 trainval, tested on 2007.
_base_ = "./fast-rcnn-vgg16_voc07.py"

voc07 = _base_.train_dataloader.dataset
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type="ConcatDataset",
        datasets=[voc07, dict(voc07, source="data/VOCdevkit/VOC2012")],
        ignore_keys=["category_ids", "image_side"],
    )
)
train_cfg = dict(max_iters=60_000, val_interval=60_000)
