"""Walk an ONNX graph at fixed input shapes and build its Relax function."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.graph.attention import emit_attention
from calib.backends.tvm.graph.converters import Converters, captured_values
from calib.backends.tvm.graph.deconvolution import emit_deconvolution
from calib.backends.tvm.graph.empty import without_empty_constants
from calib.backends.tvm.graph.gelu import gelu_input
from calib.backends.tvm.graph.layers import OpenLayer, Weights, open_layer
from calib.backends.tvm.graph.operators import Operand, as_expr, emit_operator
from calib.backends.tvm.graph.resize import emit_resize
from calib.backends.tvm.graph.tensors import Tensor, reshape
from calib.backends.tvm.kernels.layer import Grid
from calib.graph.editing import input_at
from calib.signature import TensorSpec

Result: TypeAlias = Operand | OpenLayer | Weights

GRIDS = "calib.grids"  # The module's attribute: {tensor: (scale, zero-point)}.

_SHAPE_QUERIES = ("Shape", "Size")


def import_graph(model: ir.Model, inputs: Sequence[TensorSpec], cpu: Cpu) -> tvm.IRModule:
    """A module whose `main` takes `inputs`, of static shapes, and returns a tuple."""
    builder = relax.BlockBuilder()
    values = {value.name: value for value in model.graph.inputs}
    parameters = {
        values[spec.name]: relax.Var(f"input{index}", relax.TensorType(spec.shape, spec.dtype.name))
        for index, spec in enumerate(inputs)
    }
    with builder.function("main", list(parameters.values())):
        walk = _Walk(builder, model.opset_imports.get("", 1), cpu)
        for value, parameter in parameters.items():
            walk.results[value] = Tensor.stored(builder, parameter)
        for node in model.graph:
            walk.visit(node)
        outputs = [as_expr(walk.operand(value)) for value in model.graph.outputs]
        builder.emit_func_output(relax.Tuple(outputs))
    return without_empty_constants(builder.finalize()).with_attr(GRIDS, walk.grids)


class _Walk:
    """What each value has become so far. Every `_rule` gives `None` where it does not apply."""

    def __init__(self, builder: relax.BlockBuilder, opset: int, cpu: Cpu) -> None:
        self.builder = builder
        self.converters = Converters(builder, opset)
        self.cpu = cpu
        self.results: dict[ir.Value, Result] = {}
        self.emitted: dict[ir.Value, OpenLayer] = {}  # Those layers that gave float results.
        self.grids: dict[str | None, tuple[float, int]] = {}
        self.rules = {
            "Add": self._add,
            "Clip": self._clamp,
            "Conv": self._layer,
            "ConvTranspose": self._deconvolution,
            "DequantizeLinear": self._dequantize,
            "Gemm": self._layer,
            "Identity": lambda node: self._shared(node.inputs[0]),
            "MatMul": lambda node: (
                emit_attention(node, self.operand, self.cpu) or self._layer(node)
            ),
            "QuantizeLinear": self._quantize,
            "Relu": self._clamp,
            "Resize": self._resize,
            "Shape": self._measure,
            "Size": self._measure,
        }

    def visit(self, node: ir.Node) -> None:
        with self.converters.importing(node):
            rule = self.rules.get(node.op_type) if node.domain == "" else None
            result = None if rule is None else rule(node)
            results = self._generic(node) if result is None else [result]
        self.results.update(zip(node.outputs, results, strict=True))

    def operand(self, value: ir.Value | None) -> Operand:
        """The value for a reader that cannot be fused into a layer."""
        assert value is not None
        result = self._result(value)
        if isinstance(result, Weights):
            return result.dequantized()
        if isinstance(result, OpenLayer):
            self.emitted[value] = result
            result = self.results[value] = result.emit(self.cpu)
        return result

    def _result(self, value: ir.Value | None) -> Result | None:
        if value is not None and value not in self.results and value.const_value is not None:
            return value.const_value.numpy()
        return None if value is None else self.results[value]

    def _shared(self, value: ir.Value | None) -> Operand:
        """The operand, computed once if others read it too."""
        operand = self.operand(value)
        if isinstance(operand, Tensor) and _has_other_readers(value):
            operand.settle()
        return operand

    def _fusable(self, value: ir.Value | None) -> OpenLayer | None:
        result = self._result(value)
        return result if isinstance(result, OpenLayer) and not _has_other_readers(value) else None

    def _generic(self, node: ir.Node) -> Sequence[Result]:
        captured = captured_values(node)
        values = [value for value in (*node.inputs, *captured) if value is not None]
        inputs = {value: self._shared(value) for value in values}
        known = {value: item for value, item in inputs.items() if isinstance(item, np.ndarray)}
        is_random = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
        if len(known) == len(inputs) and node.domain == "" and not is_random:
            return self.converters.evaluate(node, known)
        return emit_operator(self.converters, node, inputs)

    def _measure(self, node: ir.Node) -> Result | None:
        """Shapes are static, so all the arithmetic on them folds into constants."""
        x = self._result(node.inputs[0])
        if not isinstance(x, Tensor | OpenLayer):
            return None
        if node.op_type == "Size":
            return np.array(math.prod(x.shape), np.int64)
        start, end = node.attributes.get_int("start"), node.attributes.get_int("end")
        return np.array(x.shape[start:end], np.int64)

    def _layer(self, node: ir.Node) -> Result | None:
        x, weights = self.operand(node.inputs[0]), self._result(node.inputs[1])
        if not isinstance(x, Tensor) or not isinstance(weights, np.ndarray | Weights):
            return None
        layer = open_layer(node, x, weights)
        if layer is None or input_at(node, 2) is None:
            return layer
        bias = self._shared(node.inputs[2])
        beta = np.float32(node.attributes.get_float("beta", 1.0))
        spread = (1,) * (x.rank - 2)  # A convolution's bias lines up with axis 1.
        if isinstance(bias, np.ndarray):
            biased = layer.with_bias(beta * bias.reshape((*bias.shape, *spread)))
            if biased is not None:
                return biased
        elif not isinstance(bias, Tensor):
            return None
        term = reshape(self.builder, as_expr(bias), (*bias.shape, *spread))
        total = relax.op.add(layer.emit(self.cpu).values(), term * relax.const(float(beta)))
        return Tensor.computed(self.builder, total, layer.order)

    def _deconvolution(self, node: ir.Node) -> Result | None:
        x, weights = self.operand(node.inputs[0]), self.operand(node.inputs[1])
        bias = self._result(input_at(node, 2))
        if not isinstance(x, Tensor) or not isinstance(weights, np.ndarray):
            return None
        if not isinstance(bias, np.ndarray | None):
            return None
        return emit_deconvolution(node, x, weights, bias, self.cpu)

    def _resize(self, node: ir.Node) -> Result | None:
        x = self.operand(node.inputs[0])
        return emit_resize(node, x) if isinstance(x, Tensor) else None

    def _add(self, node: ir.Node) -> Result | None:
        for value, other in (node.inputs, node.inputs[::-1]):
            layer, term = self._fusable(value), self._result(other)
            if layer is None:
                continue
            if isinstance(term, np.ndarray):
                return layer.with_bias(term)
            if isinstance(term, Tensor | OpenLayer) and layer.takes_residual(term.shape):
                residual = self.operand(other)
                assert isinstance(residual, Tensor)
                return layer.with_residual(residual)
        return None

    def _clamp(self, node: ir.Node) -> Result | None:
        layer = self._fusable(node.inputs[0])
        if layer is None or node.attributes:
            return None
        bounds = [0.0 if node.op_type == "Relu" else -math.inf, math.inf]
        for side, value in enumerate(node.inputs[1:]):
            bound = self._result(value)
            if isinstance(bound, np.ndarray):
                bounds[side] = bound.item()
            elif bound is not None:
                return None
        return layer.with_clamp(*bounds)

    def _quantize(self, node: ir.Node) -> Result | None:
        grid = self._grid(node)
        if grid is None or node.inputs[0] is None:
            return None
        self.grids[node.inputs[0].name] = (grid.scale, grid.zero_point)
        layer = self._fusable(node.inputs[0]) or self._with_gelu(node.inputs[0])
        if layer is not None:
            return layer.emit(self.cpu, grid)
        x = self._shared(node.inputs[0])
        return x.quantized(grid) if isinstance(x, Tensor) else None

    def _with_gelu(self, value: ir.Value) -> OpenLayer | None:
        """The layer whose GELU this is, smoothed or not. What was emitted for it becomes dead."""
        node, gains = value.producer(), np.ones((), np.float32)
        if node is None or _has_other_readers(value):
            return None
        if node.op_type == "Mul" and not gelu_input(node):
            source, factor = node.inputs[0], self._result(node.inputs[1])
            if source is None or _has_other_readers(source) or not isinstance(factor, np.ndarray):
                return None
            node, gains = source.producer(), factor
        x, uses = (node and gelu_input(node)) or (None, 0)
        if x is None or x not in self.emitted or len(x.uses()) + x.is_graph_output() > uses:
            return None
        return self.emitted[x].with_gelu(gains)

    def _dequantize(self, node: ir.Node) -> Result | None:
        x, grid = self._shared(node.inputs[0]), self._grid(node)
        if isinstance(x, Tensor):
            return replace(x, grid=grid) if grid is not None and x.dtype == "uint8" else None
        scales, zero_points = self._result(node.inputs[1]), self._result(input_at(node, 2))
        if not (_is_constant(x, np.int8) and _is_constant(scales, np.float32)):
            return None
        assert isinstance(x, np.ndarray) and isinstance(scales, np.ndarray)
        if not isinstance(zero_points, np.ndarray | None) or np.any(zero_points):
            return None
        if scales.ndim > 1 or x.ndim == 0:
            return None
        extents = [1] * x.ndim
        if scales.size > 1:
            extents[node.attributes.get_int("axis", 1)] = scales.size
        return Weights(x, scales.reshape(extents))

    def _grid(self, node: ir.Node) -> Grid | None:
        """The parameters of a Q or DQ node, if they are those of a uint8 activation."""
        scale, zero_point = self._result(node.inputs[1]), self._result(input_at(node, 2))
        if zero_point is None and "output_dtype" not in node.attributes:
            zero_point = np.zeros((), np.uint8)
        if not (_is_constant(scale, np.float32) and _is_constant(zero_point, np.uint8)):
            return None
        assert isinstance(scale, np.ndarray) and isinstance(zero_point, np.ndarray)
        return Grid(scale.item(), zero_point.item()) if scale.size == 1 else None


def _has_other_readers(value: ir.Value | None) -> bool:
    assert value is not None
    readers = sum(node.op_type not in _SHAPE_QUERIES for node, _ in value.uses())
    return readers + value.is_graph_output() > 1


def _is_constant(result: Result | None, dtype: type) -> bool:
    return isinstance(result, np.ndarray) and result.dtype == dtype
