"""What a model is for decides how it is judged. Each task here reads one kind of output."""

from calib.comparison.tasks.base import Criterion, Examiner, Result, Tally, Task
from calib.comparison.tasks.steps import FloatRun, Step
from calib.comparison.tasks.views import Answer, Box, View

__all__ = [
    "Answer",
    "Box",
    "Criterion",
    "Examiner",
    "FloatRun",
    "Result",
    "Step",
    "Tally",
    "Task",
    "View",
]
