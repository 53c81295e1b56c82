"""Detectors made of several methods."""

from mmunified.unified.implicit_unit import ImplicitUniT
from mmunified.unified.yolor_multipath import YOLORMultiPath

__all__ = ["ImplicitUniT", "YOLORMultiPath"]
