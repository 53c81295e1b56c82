"""UniT: one transformer for detection, vision with language, and language."""

from mmunified.unit.answer_head import UniTAnswerHead
from mmunified.unit.backbone import UniTResNet
from mmunified.unit.detection_head import UniTDetectionHead
from mmunified.unit.model import UniT
from mmunified.unit.preprocessor import UniTDataPreprocessor
from mmunified.unit.schedule import UniTScheduleHook
from mmunified.unit.task_hook import UniTTaskHook
from mmunified.unit.transforms import UniTResize

__all__ = [
    "UniT",
    "UniTAnswerHead",
    "UniTDataPreprocessor",
    "UniTDetectionHead",
    "UniTResNet",
    "UniTResize",
    "UniTScheduleHook",
    "UniTTaskHook",
]
