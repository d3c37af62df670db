"""The accuracy of a TensorRT program, where there is no GPU to run it on."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.backends import kernel_rows
from calib.backends.tensorrt.half import cast, to_half
from calib.backends.tensorrt.precision import flag_exceptions
from calib.graph.editing import Editor, name_of, operator
from calib.graph.precision import widen_to_float32
from calib.graph.session import Session
from calib.graph.storage import read_onnx, write_onnx
from calib.interface.base import Backend, Program, Runner
from calib.plan.placement import Placement

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


class Simulation(Backend):
    """ONNX Runtime, made to compute just what the graph says.

    Left to itself it would compute FP16 in float32, quantize layers that were left in float, and
    use integer kernels that saturate on a CPU without VNNI.
    """

    name = module = "onnxruntime"
    builds_for_any_shape = True

    def placement(self, target: str | None) -> Placement:
        return kernel_rows.tensorrt()

    def open(self, program: Program, threads: int | None) -> Runner:
        return _Runner(program)

    def save(self, program: Program, path: Path) -> None:
        write_onnx(read_onnx(program.graph), path)

    def follows_graph(self, program: Program) -> bool:
        return False  # What FP16 loses belongs in the row's figures, and is no fault of a build.


class _Runner(Runner):
    def __init__(self, program: Program) -> None:
        super().__init__(program.inputs)
        model = read_onnx(program.graph)
        if (float32 := flag_exceptions(model)) is not None:
            to_half(model, float32)  # The most that the builder's flag allows.
        _round_each_half_result(model)
        outputs = [name_of(value) for value in model.graph.outputs]
        self._resources = ExitStack()
        self._session = self._resources.enter_context(Session(model, outputs, optimise=False))

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self._session(inputs)

    def close(self) -> None:
        self._resources.close()


def _round_each_half_result(model: ir.Model) -> None:
    """Compute in float32, with a Cast to FP16 and back after each FP16 node."""
    results = [
        (node, value)
        for node in model.graph
        for value in node.outputs
        if value.dtype == _HALF and operator(node) != "DequantizeLinear"  # Kernels read integers.
    ]
    widen_to_float32(model)
    editor = Editor(model.graph)
    for node, value in results:
        uses = list(value.uses())
        is_mean = operator(node) in ("GlobalAveragePool", "ReduceMean")
        rounded = _rounded_mean(editor, node) if is_mean else _rounded(editor, value)
        for reader, index in uses:
            reader.replace_input_with(index, rounded)
    model.graph.sort()


def _rounded(editor: Editor, value: ir.Value) -> ir.Value:
    return cast(editor, cast(editor, value, _HALF), _FLOAT)


def _rounded_mean(editor: Editor, node: ir.Node) -> ir.Value:
    """A mean with its inner sum rounded to FP16 too, where it may overflow."""
    operand, mean = node.inputs[0], node.outputs[0]
    assert operand is not None
    sizes = [cast(editor, editor.node("Size", "size", [each]), _FLOAT) for each in (operand, mean)]
    terms = editor.node("Div", "terms", sizes)
    total = _rounded(editor, editor.node("Mul", "total", [mean, terms]))
    return _rounded(editor, editor.node("Div", "mean", [total, terms]))
