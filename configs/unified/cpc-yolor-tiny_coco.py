# yolor-tiny, whose backbone is first pretrained on the training images without their labels.
_base_ = "../yolor/yolor-tiny_coco.py"

custom_hooks = [dict(type="CPCPretrainHook", max_iters=400)]
