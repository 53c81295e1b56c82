Collections:
  - Name: Fast R-CNN
    Paper:
      Title: "Fast R-CNN"
      URL: https://arxiv.org/abs/1504.08083
    README: configs/fast_rcnn/README.md

Models:
  - Name: fast-rcnn-vgg16
    In Collection: Fast R-CNN
    Config: configs/fast_rcnn/fast-rcnn-vgg16_coco.py
    Description: Fast R-CNN as published, with an RPN for images that have no proposals
  - Name: fast-rcnn-vgg16-voc07
    In Collection: Fast R-CNN
    Config: configs/fast_rcnn/fast-rcnn-vgg16_voc07.py
    Description: The same with the VOC 2007 schedule
  - Name: fast-rcnn-vgg16-voc0712
    In Collection: Fast R-CNN
    Config: configs/fast_rcnn/fast-rcnn-vgg16_voc0712.py
    Description: The same on VOC 2007 and 2012
  - Name: fast-rcnn-vgg16-pyramid
    In Collection: Fast R-CNN
    Config: configs/fast_rcnn/fast-rcnn-vgg16-pyramid_voc07.py
    Description: The same with the five-scale image pyramid
