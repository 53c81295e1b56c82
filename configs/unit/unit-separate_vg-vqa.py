_base_ = "./unit_vg-vqa.py"

model = dict(shared_decoder=False)
train_cfg = dict(idle="step")
