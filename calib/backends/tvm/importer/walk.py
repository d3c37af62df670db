"""Walk an ONNX graph and write it in Relax's own operators."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax

from calib.backends.rewrites import known
from calib.backends.tvm.expressions import constant, static_shape, tensor_type
from calib.backends.tvm.importer.converters import Converters, captured_values
from calib.backends.tvm.importer.empty import without_empty_constants
from calib.backends.tvm.importer.resize import emit_resize, suits_relax
from calib.backends.tvm.importer.weights import is_in_blocks, is_table, restore_blocks
from calib.backends.tvm.sizes import Sizes
from calib.graph.deconvolution import is_regrouping
from calib.graph.editing import operator
from calib.graph.rules import is_random
from calib.signature import TensorSpec

GRIDS = "calib.grids"  # The module's attribute: {tensor: (scale, zero-point)}.

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Walk:
    """Imports nodes in order, tracking what each value became. Shapes and constants are folded."""

    def __init__(self, model: ir.Model, beside: tvm.IRModule | None = None) -> None:
        self.graph = model.graph
        self.converters = Converters(relax.BlockBuilder(beside), model.opset_imports.get("", 1))
        self.computed: dict[ir.Value, relax.Expr] = {}
        self.arrays: dict[ir.Value, np.ndarray] = {}
        # Dequantized constants, which a layer gets as integers behind their `dequantize`.
        self.weights: dict[ir.Value, ir.Node] = {}
        self.grids: dict[str | None, tuple[float, int]] = {}

    def write(
        self,
        name: str,
        inputs: Sequence[TensorSpec],
        shapes: Mapping[str, Sizes],
        nodes: Iterable[ir.Node],
    ) -> tvm.IRModule:
        builder, values = self.converters.bb, {value.name: value for value in self.graph.inputs}
        for index, spec in enumerate(inputs):
            kind = tensor_type(shapes[spec.name], spec.dtype.name)
            self.computed[values[spec.name]] = relax.Var(f"input{index}", kind)
        with builder.function(name, list(self.computed.values())):
            try:
                self.visit_all(nodes)
            except Exception:
                builder._end_block()  # Or TVM would print a warning that it is still open.
                raise
            builder.emit_func_output(relax.Tuple(list(map(self.expression, self.graph.outputs))))
        # Most of TVM's passes and patterns see only dataflow blocks.
        module = without_empty_constants(builder.finalize())
        module = relax.transform.ConvertToDataflow(min_size=1)(module)
        return relax.transform.CanonicalizeBindings()(module).with_attr(GRIDS, self.grids)

    def visit_all(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            with self.converters.importing(node):
                self.visit(node)

    def visit(self, node: ir.Node) -> None:
        name, inputs = operator(node), inputs_of(node)
        computed = [self.computed[value] for value in inputs if value in self.computed]
        is_constant = not (computed or node.domain or is_random(node))
        is_tied = name == "Transpose" and inputs[0] in self.weights and is_table(inputs[0])
        is_regrouped = bool(inputs) and inputs[0] in self.weights and is_regrouping(node)
        if is_tied or is_regrouped or (is_constant and name == "DequantizeLinear"):
            self.weights[node.outputs[0]] = node
        elif is_constant:
            self._evaluate(node)
        elif name in ("Shape", "Size") and (shape := static_shape(computed[0])) is not None:
            start, end = node.attributes.get_int("start"), node.attributes.get_int("end")
            measure = shape[start:end] if name == "Shape" else math.prod(shape)
            self.arrays[node.outputs[0]] = np.array(measure, np.int64)
        elif name == "Resize" and not suits_relax(node):
            x, factors = self.expression(inputs[0]), (known(node, 2), known(node, 3))
            self.computed[node.outputs[0]] = emit_resize(self.converters.bb, node, x, *factors)
        else:
            self.computed.update(zip(node.outputs, self._convert(node), strict=True))
        if name == "QuantizeLinear":
            self._note_grid(node)

    def expression(self, value: ir.Value) -> relax.Expr:
        return self.computed[value] if value in self.computed else constant(self.array(value))

    def _convert(self, node: ir.Node) -> list[relax.Expr]:
        def read(value: ir.Value) -> relax.Expr:
            wants_table = operator(node) in ("Gather", "Transpose") and is_table(value)
            wants_integers = operator(node) in _LAYERS or node.outputs[0] in self.weights
            if value not in self.weights or not (wants_integers or wants_table):
                return self.expression(value)
            if is_in_blocks(source := self.weights[value]):
                arrays = list(map(self.array, inputs_of(source)))
                return restore_blocks(self.converters.bb, source, arrays)
            return self._convert(source)[0]

        return self.converters.convert(node, {value: read(value) for value in inputs_of(node)})

    def _evaluate(self, node: ir.Node) -> None:
        arrays = self.converters.evaluate(node, {x: self.array(x) for x in inputs_of(node)})
        self.arrays.update(zip(node.outputs, arrays, strict=True))

    def array(self, value: ir.Value) -> np.ndarray:
        if value in self.weights and value not in self.arrays:
            self._evaluate(self.weights[value])
        if value not in self.arrays and value.const_value is not None:
            return value.const_value.numpy()
        return self.arrays[value]

    def _note_grid(self, node: ir.Node) -> None:
        x, *parameters = inputs_of(node)
        if not any(value in self.computed for value in parameters):
            scale, zero_point = (*map(self.array, parameters), np.zeros((), np.uint8))[:2]
            if scale.size == 1 and zero_point.dtype in (np.uint8, np.int16):
                self.grids[x.name] = (scale.item(), zero_point.item())


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *captured_values(node)) if value is not None]
