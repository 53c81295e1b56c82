Collections:
  - Name: Implicit knowledge
    Paper:
      Title: "You Only Learn One Representation: Unified Network for Multiple Tasks"
      URL: https://arxiv.org/abs/2105.04206
    README: configs/implicit/README.md

Models:
  - Name: retinanet-implicit
    In Collection: Implicit knowledge
    Config: configs/implicit/retinanet-implicit_coco.py
    Description: mmdet's RetinaNet R50 with feature alignment and prediction refinement
  - Name: fcos-implicit
    In Collection: Implicit knowledge
    Config: configs/implicit/fcos-implicit_coco.py
    Description: mmdet's FCOS R50 with feature alignment and prediction refinement
  - Name: atss-implicit
    In Collection: Implicit knowledge
    Config: configs/implicit/atss-implicit_coco.py
    Description: mmdet's ATSS R50 with feature alignment and prediction refinement
  - Name: rtmdet-tiny-implicit
    In Collection: Implicit knowledge
    Config: configs/implicit/rtmdet-tiny-implicit_coco.py
    Description: mmdet's RTMDet-tiny with feature alignment and prediction refinement
  - Name: faster-rcnn-implicit
    In Collection: Implicit knowledge
    Config: configs/implicit/faster-rcnn-implicit_coco.py
    Description: mmdet's Faster R-CNN R50 with feature alignment and prediction refinement
  - Name: yolov4-csp-fast
    In Collection: Implicit knowledge
    Config: configs/implicit/yolov4-csp-fast_coco.py
    Description: The baseline of the paper's ablation; 640 px
  - Name: yolor-csp-fast
    In Collection: Implicit knowledge
    Config: configs/implicit/yolor-csp-fast_coco.py
    Description: That baseline with alignment and refinement; 640 px
