"""ONNX Runtime, on the CPU."""

import shutil
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime

from calib.backends.base import Backend, Program, Runner
from calib.errors import BackendError, CalibWarning
from calib.files import data_file
from calib.plan.placement import Placement

_FATAL_ONLY = 4
_PROBE = """<ir_version: 7, opset_import: ["": 13]>
probe (uint8[4, 64] a) => (int32[4, 16] c) { c = MatMulInteger(a, b) }"""


class OnnxRuntimeBackend(Backend):
    """Standard Q/DQ, placed so that ONNX Runtime fuses it into its integer kernels."""

    name = "onnxruntime"
    module = "onnxruntime"

    def placement(self, target: str | None) -> Placement:
        return Placement(
            spatial_axes=3,
            bridges=Placement.bridges - {"ReduceMean"},
            always_requantized=frozenset(
                {"Conv", "Add", "AveragePool", "Concat", "GlobalAveragePool"}
            ),
            integer_bias=True,
            row_bias=True,
            unsigned_weights=target == "avx2",
        )

    def open(self, program: Program, threads: int | None) -> Runner:
        return OnnxRuntimeRunner(program, threads)

    def save(self, program: Program, path: Path) -> None:
        # Imported late: a child process that only runs the model starts faster without onnx-ir.
        from calib.graph.storage import read_onnx, write_onnx

        if program.precision == "int8" and program.target is None and int8_weights_saturate():
            warnings.warn(
                "on this CPU, which has no VNNI, ONNX Runtime saturates with int8 weights: run the "
                'saved model with session.x64quantprecision=1, or quantize with target "avx2"',
                CalibWarning,
                stacklevel=3,
            )
        if data_file(program.graph).exists():  # The model holds that file's name.
            write_onnx(read_onnx(program.graph), path)
        else:
            shutil.copyfile(program.graph, path)


class OnnxRuntimeRunner(Runner):
    def __init__(self, program: Program, threads: int | None) -> None:
        super().__init__(program.inputs)
        self._program = program  # Its weights may be mapped.
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or 0
        if program.precision == "int8" and int8_weights_saturate():
            options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            self._session = onnxruntime.InferenceSession(
                program.graph, options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise BackendError(f"ONNX Runtime cannot load the model: {error}") from error

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        if self._session is None:
            raise BackendError("This runner is closed.")
        feed = {spec.name: array for spec, array in zip(self.inputs, inputs, strict=True)}
        try:
            return self._session.run(None, feed)
        except Exception as error:
            raise BackendError(f"ONNX Runtime cannot run the model: {error}") from error

    def close(self) -> None:
        self._session = None


@cache
def int8_weights_saturate() -> bool:
    """Whether ONNX Runtime's uint8 x int8 kernel overflows its 16-bit sums on this CPU."""
    from onnx import numpy_helper, parser

    probe = parser.parse_model(_PROBE)
    probe.graph.initializer.append(numpy_helper.from_array(np.full((64, 16), 127, np.int8), "b"))
    session = onnxruntime.InferenceSession(
        probe.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    [sums] = session.run(None, {"a": np.full((4, 64), 255, np.uint8)})
    return bool((sums != 64 * 255 * 127).any())
