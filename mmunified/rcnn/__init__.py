"""Fast R-CNN and MultiPath: the trunk, RoI extractors, box heads and test-time refinements."""

from mmunified.rcnn.bbox_head import FastRCNNBBoxHead
from mmunified.rcnn.detector import RegionDetector
from mmunified.rcnn.extractors import FastRCNNRoIExtractor, MultiPathRoIExtractor
from mmunified.rcnn.integral import IntegralBBoxHead
from mmunified.rcnn.low_rank import with_low_rank_layers
from mmunified.rcnn.roi_head import RegionRoIHead
from mmunified.rcnn.target_statistics import TargetStatisticsHook
from mmunified.rcnn.transforms import WithProposals
from mmunified.rcnn.vgg import VGG16

__all__ = [
    "VGG16",
    "FastRCNNBBoxHead",
    "FastRCNNRoIExtractor",
    "IntegralBBoxHead",
    "MultiPathRoIExtractor",
    "RegionDetector",
    "RegionRoIHead",
    "TargetStatisticsHook",
    "WithProposals",
    "with_low_rank_layers",
]
