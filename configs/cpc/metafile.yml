Collections:
  - Name: CPC v2
    Paper:
      Title: Data-Efficient Image Recognition with Contrastive Predictive Coding
      URL: https://arxiv.org/abs/1905.09272
    README: configs/cpc/README.md

Models:
  - Name: cpc-lite
    In Collection: CPC v2
    Config: configs/cpc/cpc-lite_cifar10.py
    Description: Pretrains a small encoder on unlabelled images, on a CPU; 32 px
  - Name: cpc-resnet161
    In Collection: CPC v2
    Config: configs/cpc/cpc-resnet161_imagenet.py
    Description: CPC v2's pretraining as published; 300 px
  - Name: cpc-v1
    In Collection: CPC v2
    Config: configs/cpc/cpc-v1_imagenet.py
    Description: The baseline of cpc-resnet161, with a ResNet-101; 300 px
  - Name: faster-rcnn-cpc-lite
    In Collection: CPC v2
    Config: configs/cpc/faster-rcnn-cpc-lite_voc0712.py
    Description: A detector that takes cpc-lite's encoder as --weights; 320 px
  - Name: faster-rcnn-cpc-resnet161
    In Collection: CPC v2
    Config: configs/cpc/faster-rcnn-cpc-resnet161_voc0712.py
    Description: The paper's detector, which needs cpc-resnet161's encoder as --weights; 1000 px
