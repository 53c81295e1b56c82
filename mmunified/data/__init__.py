"""Reading and checking data sets, and the transforms that several methods share."""

from mmunified.data import transforms
from mmunified.data.collating import quick_collate, stacking_collate
from mmunified.data.dataset import FolderDataset
from mmunified.data.labelled import LabelledData
from mmunified.data.reading import read_data

__all__ = [
    "FolderDataset",
    "LabelledData",
    "quick_collate",
    "read_data",
    "stacking_collate",
    "transforms",
]
