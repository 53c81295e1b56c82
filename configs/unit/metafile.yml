Collections:
  - Name: UniT
    Paper:
      Title: "UniT: Multimodal Multitask Learning with a Unified Transformer"
      URL: https://arxiv.org/abs/2102.10772
    README: configs/unit/README.md

Models:
  - Name: unit-lite
    In Collection: UniT
    Config: configs/unit/unit-lite_coco.py
    Description: A transformer for a CPU and a few hundred images, on an ImageNet ResNet-18; 256 px
  - Name: unit-detr
    In Collection: UniT
    Config: configs/unit/unit-detr_coco.py
    Description: To fine-tune the converted facebook/detr-resnet-50; 800 px
  - Name: unit
    In Collection: UniT
    Config: configs/unit/unit_coco.py
    Description: As published, for detection alone; 800 px
