"""Predictors: the one interface through which every kind of model answers questions."""

from typing import TYPE_CHECKING

from reelqa.inference.base import FeatureSource, Prediction, Predictor
from reelqa.util.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from reelqa.inference.frame_selection import FrameSelector
    from reelqa.inference.zero_shot import ZeroShotPredictor

__all__ = ["FeatureSource", "FrameSelector", "Prediction", "Predictor", "ZeroShotPredictor"]

# Imported on first use, since they import extraction and the cluster, and training does not.
_LAZY_MODULES = {
    "FrameSelector": "reelqa.inference.frame_selection",
    "ZeroShotPredictor": "reelqa.inference.zero_shot",
}
__getattr__ = create_lazy_getattr(__name__, _LAZY_MODULES)
