"""Reading and checking data sets, and the transforms that several methods share."""

from mmunified.data import transforms
from mmunified.data.dataset import FolderDataset
from mmunified.data.labelled import LabelledData
from mmunified.data.reading import read_data

__all__ = ["FolderDataset", "LabelledData", "read_data", "transforms"]
