_base_ = "./unit_coco-vqa.py"

model = dict(shared_decoder=False)
train_cfg = dict(idle="step")
