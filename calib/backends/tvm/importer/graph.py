"""Walk an ONNX graph at fixed input shapes, and write it in Relax's own operators."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax

from calib.backends.tvm.expressions import constant, static_shape
from calib.backends.tvm.importer.converters import Converters, captured_values
from calib.backends.tvm.importer.empty import without_empty_constants
from calib.backends.tvm.importer.resize import emit_resize, enlarges_evenly
from calib.graph.editing import operator
from calib.graph.rules import is_random
from calib.signature import TensorSpec

GRIDS = "calib.grids"  # The module's attribute: {tensor: (scale, zero-point)}.

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def import_graph(model: ir.Model, inputs: Sequence[TensorSpec]) -> tvm.IRModule:
    """A module whose `main` takes `inputs`, of static shapes, and returns a tuple."""
    builder, graph = relax.BlockBuilder(), model.graph
    walk = _Walk(Converters(builder, model.opset_imports.get("", 1)))
    values = {value.name: value for value in graph.inputs}
    for index, spec in enumerate(inputs):
        kind = relax.TensorType(spec.shape, spec.dtype.name)
        walk.computed[values[spec.name]] = relax.Var(f"input{index}", kind)
    with builder.function("main", list(walk.computed.values())):
        for node in graph:
            with walk.converters.importing(node):
                walk.visit(node)
        builder.emit_func_output(relax.Tuple(list(map(walk.expression, graph.outputs))))
    # Most of TVM's passes and patterns see only dataflow blocks.
    module = without_empty_constants(builder.finalize())
    module = relax.transform.ConvertToDataflow(min_size=1)(module)
    return relax.transform.CanonicalizeBindings()(module).with_attr(GRIDS, walk.grids)


class _Walk:
    """What each value has become so far. Shapes and the arithmetic on constants are folded."""

    def __init__(self, converters: Converters) -> None:
        self.converters = converters
        self.computed: dict[ir.Value, relax.Expr] = {}
        self.arrays: dict[ir.Value, np.ndarray] = {}
        # Dequantized constants, which a layer gets as integers behind their `dequantize`.
        self.weights: dict[ir.Value, ir.Node] = {}
        self.grids: dict[str | None, tuple[float, int]] = {}

    def visit(self, node: ir.Node) -> None:
        name, inputs = operator(node), _inputs(node)
        computed = [self.computed[value] for value in inputs if value in self.computed]
        is_constant = not (computed or node.domain or is_random(node))
        if is_constant and name == "DequantizeLinear":
            self.weights[node.outputs[0]] = node
        elif is_constant:
            self._evaluate(node)
        elif name in ("Shape", "Size") and (shape := static_shape(computed[0])) is not None:
            start, end = node.attributes.get_int("start"), node.attributes.get_int("end")
            measure = shape[start:end] if name == "Shape" else math.prod(shape)
            self.arrays[node.outputs[0]] = np.array(measure, np.int64)
        elif name == "Resize" and not enlarges_evenly(node):
            x = self.expression(inputs[0])
            self.computed[node.outputs[0]] = emit_resize(self.converters.bb, node, x)
        else:
            self.computed.update(zip(node.outputs, self._convert(node), strict=True))
        if name == "QuantizeLinear":
            self._note_grid(node)

    def expression(self, value: ir.Value) -> relax.Expr:
        return self.computed[value] if value in self.computed else constant(self._array(value))

    def _convert(self, node: ir.Node) -> list[relax.Expr]:
        def read(value: ir.Value) -> relax.Expr:
            if value in self.weights and operator(node) in _LAYERS:
                return self._convert(self.weights[value])[0]
            return self.expression(value)

        return self.converters.convert(node, {value: read(value) for value in _inputs(node)})

    def _evaluate(self, node: ir.Node) -> None:
        arrays = self.converters.evaluate(node, {x: self._array(x) for x in _inputs(node)})
        self.arrays.update(zip(node.outputs, arrays, strict=True))

    def _array(self, value: ir.Value) -> np.ndarray:
        if value in self.weights and value not in self.arrays:
            self._evaluate(self.weights[value])
        if value not in self.arrays and value.const_value is not None:
            return value.const_value.numpy()
        return self.arrays[value]

    def _note_grid(self, node: ir.Node) -> None:
        x, *parameters = _inputs(node)
        if not any(value in self.computed for value in parameters):
            scale, zero_point = (*map(self._array, parameters), np.zeros((), np.uint8))[:2]
            if scale.size == 1 and zero_point.dtype in (np.uint8, np.int16):
                self.grids[x.name] = (scale.item(), zero_point.item())


def _inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *captured_values(node)) if value is not None]
