_base_ = "./unit_all.py"

model = dict(shared_decoder=False)
