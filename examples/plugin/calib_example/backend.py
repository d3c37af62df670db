"""calib compare model.onnx --calibration model.calib --data x.npy --backend unfused"""

from pathlib import Path

import numpy as np
import onnx

import calib


class Unfused(calib.Backend):
    """Runs each Q/DQ node as it is written: what the graph means, with no integer kernel."""

    name = "unfused"
    module = "onnxruntime"

    def placement(self, target: str | None) -> calib.Placement:
        return calib.Placement(bridges=frozenset())  # Only the layers' inputs and weights.

    def open(self, program: calib.Program, threads: int | None) -> calib.Runner:
        return UnfusedRunner(program, threads)

    def save(self, program: calib.Program, path: Path) -> None:
        onnx.save(onnx.load(program.graph), path)


class UnfusedRunner(calib.Runner):
    def __init__(self, program: calib.Program, threads: int | None) -> None:
        import onnxruntime  # Imported late, so that `calib backends` works without it.

        super().__init__(program.inputs)
        self.program = program  # Its files last as long as it does.
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads or 0
        self.session = onnxruntime.InferenceSession(
            program.graph, options, ["CPUExecutionProvider"]
        )

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        names = [spec.name for spec in self.inputs]
        return self.session.run(None, dict(zip(names, inputs, strict=True)))

    def close(self) -> None:
        self.session = None
