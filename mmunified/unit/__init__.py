"""UniT: one transformer for detection, vision with language, and language."""

from mmunified.unit import data
from mmunified.unit.answer_head import UniTAnswerHead
from mmunified.unit.backbone import UniTResNet
from mmunified.unit.detection_head import UniTDetectionHead
from mmunified.unit.loop import MultiTaskTrainLoop
from mmunified.unit.metrics import MultiTaskMetric, UniTAccuracy, VQAAccuracy
from mmunified.unit.model import UniT
from mmunified.unit.preprocessor import UniTDataPreprocessor
from mmunified.unit.published import published_tasks
from mmunified.unit.schedule import UniTScheduleHook
from mmunified.unit.task_hook import UniTTaskHook
from mmunified.unit.tasks import detection_task, table_task, use_tasks
from mmunified.unit.transforms import UniTResize
from mmunified.unit.visualization import UniTVisualizationHook

__all__ = [
    "MultiTaskMetric",
    "MultiTaskTrainLoop",
    "UniT",
    "UniTAccuracy",
    "UniTAnswerHead",
    "UniTDataPreprocessor",
    "UniTDetectionHead",
    "UniTResNet",
    "UniTResize",
    "UniTScheduleHook",
    "UniTTaskHook",
    "UniTVisualizationHook",
    "VQAAccuracy",
    "data",
    "detection_task",
    "published_tasks",
    "table_task",
    "use_tasks",
]
