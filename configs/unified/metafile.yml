Collections:
  - Name: Unified
    README: configs/unified/README.md

Models:
  - Name: yolor-multipath-tiny
    In Collection: Unified
    Config: configs/unified/yolor-multipath-tiny_coco.py
    Description: yolor-tiny with a MultiPath second stage
  - Name: unit-lite-implicit
    In Collection: Unified
    Config: configs/unified/unit-lite-implicit_coco.py
    Description: unit-lite with implicit representations for each task
  - Name: cpc-yolor-tiny
    In Collection: Unified
    Config: configs/unified/cpc-yolor-tiny_coco.py
    Description: yolor-tiny, whose backbone is first pretrained with CPC
