Collections:
  - Name: MultiPath
    Paper:
      Title: "A MultiPath Network for Object Detection"
      URL: https://arxiv.org/abs/1604.02135
    README: configs/multipath/README.md

Models:
  - Name: multipath-lite
    In Collection: MultiPath
    Config: configs/multipath/multipath-lite_coco.py
    Description: MultiPath on a pretrained ResNet-18, sized for a CPU
  - Name: multipath-lite-mask
    In Collection: MultiPath
    Config: configs/multipath/multipath-lite-mask_coco.py
    Description: The same with a mask head
  - Name: multipath-vgg16
    In Collection: MultiPath
    Config: configs/multipath/multipath-vgg16_coco.py
    Description: MultiPath as released, with a frozen trunk
  - Name: multipath-vgg16-two-phase
    In Collection: MultiPath
    Config: configs/multipath/multipath-vgg16-two-phase_coco.py
    Description: The same, training the trunk in a second phase
  - Name: faster-rcnn-foveal
    In Collection: MultiPath
    Config: configs/multipath/faster-rcnn-foveal_coco.py
    Description: mmdet's Faster R-CNN with foveal regions and skip pooling
  - Name: faster-rcnn-integral
    In Collection: MultiPath
    Config: configs/multipath/faster-rcnn-integral_coco.py
    Description: mmdet's Faster R-CNN with the integral loss
  - Name: mask-rcnn-foveal
    In Collection: MultiPath
    Config: configs/multipath/mask-rcnn-foveal_coco.py
    Description: mmdet's Mask R-CNN with foveal regions and skip pooling
  - Name: mask-rcnn-integral
    In Collection: MultiPath
    Config: configs/multipath/mask-rcnn-integral_coco.py
    Description: mmdet's Mask R-CNN with the integral loss
  - Name: cascade-rcnn-foveal
    In Collection: MultiPath
    Config: configs/multipath/cascade-rcnn-foveal_coco.py
    Description: mmdet's Cascade R-CNN with foveal regions and skip pooling
  - Name: cascade-rcnn-integral
    In Collection: MultiPath
    Config: configs/multipath/cascade-rcnn-integral_coco.py
    Description: mmdet's Cascade R-CNN with the integral loss
