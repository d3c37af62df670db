"""What every refinement pass is."""

from abc import ABC, abstractmethod

from calib.refine.workspace import Workspace
from calib.text import as_call


class Refinement(ABC):
    """One way to recover accuracy. Its `repr` is recorded in the calibration."""

    @abstractmethod
    def refine(self, workspace: Workspace) -> None:
        """Look at the model and its data, and record changes in the workspace."""

    def __repr__(self) -> str:
        return as_call(self)
