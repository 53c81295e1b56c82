"""From a checkpoint to predictions."""

from mmunified.deploy.predictor import Predictor, load

__all__ = ["Predictor", "load"]
