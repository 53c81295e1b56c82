"""YOLOR, Fast R-CNN, MultiPath, UniT and CPC v2 for MMDetection 3.

Importing the package registers everything.
"""

from mmunified import host  # isort: skip  # first, as it makes mmdet importable
from mmunified import cpc, data, engine, implicit, rcnn, unified, unit, yolor
from mmunified.deploy import load

__version__ = "0.1.0"
__all__ = ["cpc", "data", "engine", "host", "implicit", "load", "rcnn", "unified", "unit", "yolor"]
