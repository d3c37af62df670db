"""Accuracy and speed of one model on several backends, side by side."""

from calib.comparison.report import Report, Row
from calib.comparison.run import compare
from calib.comparison.tasks.lookup import task

__all__ = ["Report", "Row", "compare", "task"]
