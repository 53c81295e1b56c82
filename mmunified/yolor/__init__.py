"""YOLOR: networks, loss, augmentation and schedule."""

from mmunified.yolor.anchors import AnchorFitHook
from mmunified.yolor.assigners import YOLORAssigner, YOLORSimOTAAssigner
from mmunified.yolor.backbone import YOLORBackbone
from mmunified.yolor.detector import YOLOR
from mmunified.yolor.head import YOLORHead
from mmunified.yolor.loss import YOLORLoss
from mmunified.yolor.mosaic_dataset import MosaicDataset
from mmunified.yolor.neck import YOLORNeck
from mmunified.yolor.schedule import YOLORScheduleHook
from mmunified.yolor.task_heads import EmbeddingHead, ImageLabelHead
from mmunified.yolor.task_metrics import EmbeddingMetric, ImageLabelMetric

__all__ = [
    "YOLOR",
    "AnchorFitHook",
    "EmbeddingHead",
    "EmbeddingMetric",
    "ImageLabelHead",
    "ImageLabelMetric",
    "MosaicDataset",
    "YOLORAssigner",
    "YOLORBackbone",
    "YOLORHead",
    "YOLORLoss",
    "YOLORNeck",
    "YOLORScheduleHook",
    "YOLORSimOTAAssigner",
]
