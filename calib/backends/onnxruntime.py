"""ONNX Runtime, on the CPU."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

from calib.backends.targets import CPU_TARGETS, needs_paired_weights, require_exact_sums
from calib.errors import BackendError
from calib.files import data_file
from calib.interface.base import Backend, Program, Runner
from calib.logs import quiet_session_options

if TYPE_CHECKING:
    import onnx_ir as ir

    from calib.plan.placement import Placement

_PROBE = """<ir_version: 7, opset_import: ["": 13]>
probe (uint8[4, 64] a) => (int32[4, 16] c) { c = MatMulInteger(a, b) }"""


class OnnxRuntimeBackend(Backend):
    """Standard Q/DQ, placed so that ONNX Runtime fuses it into its integer kernels."""

    name = "onnxruntime"
    module = "onnxruntime"
    targets = CPU_TARGETS
    builds_for_any_shape = True

    def placement(self, target: str | None) -> Placement:
        from calib.backends import kernel_rows

        return kernel_rows.onnxruntime(needs_paired_weights(target))

    def respell(self, model: ir.Model, excluded: Collection[str]) -> None:
        # Imported late: a child process that only runs the model starts faster without onnx-ir.
        from calib.backends.rewrites import apply_rules, deconvolution, tables
        from calib.backends.rewrites.integer_recurrent import use_integer_products
        from calib.backends.rewrites.nbits import use_nbits_kernels
        from calib.backends.rewrites.onnxruntime import avoid_misreads
        from calib.backends.rewrites.weights import restore_weights_at_load
        from calib.plan.fences import fence_float_nodes

        use_integer_products(model, excluded)
        use_nbits_kernels(model)
        apply_rules(model, tables.RULES, "ONNX Runtime")
        restore_weights_at_load(model.graph, excluded)
        apply_rules(model, deconvolution.RULES, "ONNX Runtime")
        avoid_misreads(model)
        fence_float_nodes(model.graph, excluded)

    def open(self, program: Program, threads: int | None) -> Runner:
        require_exact_sums(program, int8_weights_saturate)
        return OnnxRuntimeRunner(program, threads)

    def open_saved(self, program: Program, path: Path) -> Runner:
        return self.open(replace(program, graph=path), None)

    def save(self, program: Program, path: Path) -> None:
        from calib.graph.storage import read_onnx, write_onnx

        if data_file(program.graph).exists():  # The model refers to that file by name.
            write_onnx(read_onnx(program.graph), path)
        else:
            shutil.copyfile(program.graph, path)


class OnnxRuntimeRunner(Runner):
    def __init__(self, program: Program, threads: int | None) -> None:
        super().__init__(program.inputs)
        self._program = program  # Its weights may be mapped.
        options = quiet_session_options()
        options.intra_op_num_threads = threads or 0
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
