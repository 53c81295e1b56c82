Collections:
  - Name: YOLOR
    Paper:
      Title: "You Only Learn One Representation: Unified Network for Multiple Tasks"
      URL: https://arxiv.org/abs/2105.04206
    README: configs/yolor/README.md

Models:
  - Name: yolor-tiny
    In Collection: YOLOR
    Config: configs/yolor/yolor-tiny_coco.py
    Description: For a CPU and a few hundred images, from scratch; 320 px
  - Name: yolor-resnet18
    In Collection: YOLOR
    Config: configs/yolor/yolor-resnet18_coco.py
    Description: An ImageNet ResNet-18 under yolor-tiny's neck; 320 px
  - Name: yolov4-csp
    In Collection: YOLOR
    Config: configs/yolor/yolov4-csp_coco.py
    Description: The baseline of yolor-csp, without implicit knowledge; 640 px
  - Name: yolor-csp
    In Collection: YOLOR
    Config: configs/yolor/yolor-csp_coco.py
    Description: As published; 640 px
  - Name: yolov4-csp-x
    In Collection: YOLOR
    Config: configs/yolor/yolov4-csp-x_coco.py
    Description: The baseline of yolor-csp-x; 640 px
  - Name: yolor-csp-x
    In Collection: YOLOR
    Config: configs/yolor/yolor-csp-x_coco.py
    Description: As published; 640 px
  - Name: yolor-p6
    In Collection: YOLOR
    Config: configs/yolor/yolor-p6_coco.py
    Description: As published; 1280 px
  - Name: yolor-w6
    In Collection: YOLOR
    Config: configs/yolor/yolor-w6_coco.py
    Description: As published; 1280 px
  - Name: yolor-e6
    In Collection: YOLOR
    Config: configs/yolor/yolor-e6_coco.py
    Description: As published; 1280 px
  - Name: yolor-d6
    In Collection: YOLOR
    Config: configs/yolor/yolor-d6_coco.py
    Description: As published; 1280 px
  - Name: yolor-tiny-labels
    In Collection: YOLOR
    Config: configs/yolor/yolor-tiny-labels_coco.py
    Description: yolor-tiny with multi-label image classification
  - Name: yolor-csp-labels
    In Collection: YOLOR
    Config: configs/yolor/yolor-csp-labels_coco.py
    Description: The paper's joint detection and multi-label image classification
  - Name: yolor-tiny-embedding
    In Collection: YOLOR
    Config: configs/yolor/yolor-tiny-embedding_coco.py
    Description: yolor-tiny with feature embedding
  - Name: yolor-csp-embedding
    In Collection: YOLOR
    Config: configs/yolor/yolor-csp-embedding_coco.py
    Description: The paper's joint detection and feature embedding
