"""Which layers lose accuracy in INT8, and which to keep in float to meet a budget."""

from calib.analysis.budget import tune
from calib.analysis.sensitivity import inspect
from calib.analysis.tuning import Tuning
from calib.comparison.layers.records import LayerSensitivity, Sensitivity

__all__ = ["LayerSensitivity", "Sensitivity", "Tuning", "inspect", "tune"]
