# The paper's last 150 epochs. Run it with --resume and the 300-epoch run's last.pth.
_base_ = "./yolor-p6_coco.py"

train_cfg = dict(max_epochs=450)
train_dataloader = dict(
    dataset=dict(tiles=9, scale=0.8, mixup=0.2, final=dict(share=25 / 450, tiles=4))
)
