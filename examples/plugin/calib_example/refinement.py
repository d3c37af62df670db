"""calib calibrate model.onnx --data x.npy -o model.calib --refine fast,whole-inputs"""

from calib.refine import Refinement, Workspace


class WholeInputs(Refinement):
    """Never clips the model's inputs, whatever the calibrator does to other tensors."""

    def refine(self, workspace: Workspace) -> None:
        inputs = {value.name for value in workspace.graph.inputs} - workspace.overridden
        for name, statistics in workspace.statistics.items():
            if name in inputs:
                workspace.ranges[name] = (statistics.low, statistics.high)
