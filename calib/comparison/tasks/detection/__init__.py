"""Object detection, judged by COCO's mean average precision (mAP)."""

from calib.comparison.tasks.detection.task import Detection

__all__ = ["Detection"]
