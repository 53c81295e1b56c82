_base_ = "./unit_coco-vg-vqa.py"

model = dict(shared_decoder=False)
train_cfg = dict(idle="step")
