"""CPC v2: pretraining on unlabelled images, by itself or before any detector's training."""

from mmunified.cpc.datasets import ImageFolderDataset, ResizedDataset
from mmunified.cpc.encoder import CPCResNet
from mmunified.cpc.hook import CPCPretrainHook
from mmunified.cpc.metric import CPCMetric
from mmunified.cpc.model import CPC

__all__ = [
    "CPC",
    "CPCMetric",
    "CPCPretrainHook",
    "CPCResNet",
    "ImageFolderDataset",
    "ResizedDataset",
]
