"""Hooks, optimiser construction and metrics that several methods share."""

from mmunified.engine.checkpoint_hook import BestAndLastCheckpointHook
from mmunified.engine.coco_metric import FastCocoMetric
from mmunified.engine.curves import CurvesHook
from mmunified.engine.ema import RampedEMA, RampedEMAHook
from mmunified.engine.fine_tune import FineTuneHook
from mmunified.engine.muon import MuonAdamW
from mmunified.engine.optimizer import GroupedOptimWrapperConstructor
from mmunified.engine.progress import ProgressBarHook
from mmunified.engine.replayed_steps import ReplayedStepsHook
from mmunified.engine.sanity import SanityHook
from mmunified.engine.steps import SeededStepsHook
from mmunified.engine.timm_backbone import TimmBackbone
from mmunified.engine.trained_size import TrainedSizeHook
from mmunified.host.precision import MixedPrecisionOptimWrapper

__all__ = [
    "BestAndLastCheckpointHook",
    "CurvesHook",
    "FastCocoMetric",
    "FineTuneHook",
    "GroupedOptimWrapperConstructor",
    "MixedPrecisionOptimWrapper",
    "MuonAdamW",
    "ProgressBarHook",
    "RampedEMA",
    "RampedEMAHook",
    "ReplayedStepsHook",
    "SanityHook",
    "SeededStepsHook",
    "TimmBackbone",
    "TrainedSizeHook",
]
