"""Semantic segmentation, judged by the mean intersection over union (IoU) of its classes."""

from calib.comparison.tasks.segmentation.task import Segmentation

__all__ = ["Segmentation"]
