"""UniT's data sets and batch samplers."""

from mmunified.unit.data.multi_task import MultiTaskDataset
from mmunified.unit.data.samplers import TaskBatchSampler, TaskMixSampler
from mmunified.unit.data.tables import GlueDataset, SnliVeDataset, TableDataset
from mmunified.unit.data.visual_genome import VisualGenomeDataset
from mmunified.unit.data.vqa import VQADataset

__all__ = [
    "GlueDataset",
    "MultiTaskDataset",
    "SnliVeDataset",
    "TableDataset",
    "TaskBatchSampler",
    "TaskMixSampler",
    "VQADataset",
    "VisualGenomeDataset",
]
