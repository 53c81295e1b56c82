"""YOLOR and implicit knowledge for MMDetection 3. Importing the package registers everything."""

from mmunified import host  # isort: skip  # first, as it makes mmdet importable
from mmunified import data, engine, implicit, yolor
from mmunified.deploy import load

__version__ = "0.1.0"
__all__ = ["data", "engine", "host", "implicit", "load", "yolor"]
