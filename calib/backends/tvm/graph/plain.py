"""An ONNX graph in Relax's own operators: no kernels, no fusion and no change of layout."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax

from calib.backends.rewrites import known
from calib.backends.rewrites.indexing import lengths
from calib.backends.rewrites.values import operand
from calib.backends.tvm.graph.converters import Converters, captured_values
from calib.backends.tvm.graph.empty import without_empty_constants
from calib.backends.tvm.graph.resize import emit_resize
from calib.backends.tvm.graph.tensors import Tensor, constant, static_shape
from calib.signature import TensorSpec

_Result: TypeAlias = relax.Expr | np.ndarray
# Weights stay integers behind their dequantize, which is what a pass for INT8 looks for.
_NEVER_FOLDED = ("DequantizeLinear", "Random", "Bernoulli", "Multinomial")


def import_plain(model: ir.Model, inputs: Sequence[TensorSpec]) -> tvm.IRModule:
    """A module whose `main` takes `inputs`, of static shapes, and returns a tuple."""
    builder, graph = relax.BlockBuilder(), model.graph
    converters = Converters(builder, model.opset_imports.get("", 1))
    values = {value.name: value for value in graph.inputs}
    results: dict[ir.Value, _Result] = {
        values[spec.name]: relax.Var(f"input{index}", relax.TensorType(spec.shape, spec.dtype.name))
        for index, spec in enumerate(inputs)
    }

    def result(value: ir.Value) -> _Result:
        if value not in results and value.const_value is not None:
            return value.const_value.numpy()
        return results[value]

    with builder.function("main", list(results.values())):
        for node in graph:
            read = [value for value in (*node.inputs, *captured_values(node)) if value is not None]
            with converters.importing(node):
                outputs = _convert(converters, node, {value: result(value) for value in read})
            results.update(zip(node.outputs, outputs, strict=True))
        builder.emit_func_output(relax.Tuple([_as_expr(result(v)) for v in graph.outputs]))
    # Most of TVM's passes and patterns see only dataflow blocks.
    module = relax.transform.ConvertToDataflow(min_size=1)(
        without_empty_constants(builder.finalize())
    )
    return relax.transform.CanonicalizeBindings()(module)


def _convert(
    converters: Converters, node: ir.Node, inputs: Mapping[ir.Value, _Result]
) -> Sequence[_Result]:
    arrays = {value: x for value, x in inputs.items() if isinstance(x, np.ndarray)}
    is_standard = node.domain == ""
    if is_standard and len(arrays) == len(inputs) and not node.op_type.startswith(_NEVER_FOLDED):
        return converters.evaluate(node, arrays)
    if is_standard and node.op_type in ("Shape", "Size"):
        [x] = inputs.values()
        if (shape := static_shape(x)) is not None:
            start, end = node.attributes.get_int("start"), node.attributes.get_int("end")
            measure = shape[start:end] if node.op_type == "Shape" else math.prod(shape)
            return [np.array(measure, np.int64)]
    if is_standard and node.op_type == "Resize" and not _enlarges_evenly(node):
        x = converters.bb.emit(_as_expr(inputs[operand(node)]))
        return [emit_resize(node, Tensor.stored(converters.bb, x)).values()]
    return converters.convert(node, {value: _as_expr(x) for value, x in inputs.items()})


def _enlarges_evenly(node: ir.Node) -> bool:
    """Relax's Resize is kept for enlarging an image by whole factors. It can get others wrong."""
    shape, scales, sizes = lengths(operand(node)), known(node, 2), known(node, 3)
    if "axes" in node.attributes or len(shape) != 4 or (scales is not None and sizes is not None):
        return False
    factors = scales if sizes is None else sizes / shape
    return bool(np.all(factors[:2] == 1) and not np.any(factors % 1))


def _as_expr(result: _Result) -> relax.Expr:
    return constant(result) if isinstance(result, np.ndarray) else result
