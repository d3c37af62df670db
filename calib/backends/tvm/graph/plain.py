"""An ONNX graph in Relax's own operators: no kernels, no fusion and no change of layout."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax

from calib.backends.tvm.graph.converters import Converters, captured_values, describe
from calib.backends.tvm.graph.resize import emit_resize
from calib.backends.tvm.graph.tensors import Tensor, constant, static_shape
from calib.errors import BackendError, CalibError
from calib.graph.editing import input_at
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
            try:
                outputs = _convert(converters, node, {value: result(value) for value in read})
            except CalibError:
                raise
            except Exception as error:  # TVM's converters raise every kind.
                raise BackendError(f"TVM cannot import {describe(node)}: {error}") from error
            results.update(zip(node.outputs, outputs, strict=True))
        builder.emit_func_output(relax.Tuple([_as_expr(result(v)) for v in graph.outputs]))
    # Most of TVM's passes and patterns see only dataflow blocks.
    module = relax.transform.ConvertToDataflow(min_size=1)(builder.finalize())
    return relax.transform.CanonicalizeBindings()(module)


def _convert(
    converters: Converters, node: ir.Node, inputs: Mapping[ir.Value, _Result]
) -> Sequence[_Result]:
    known = {value: x for value, x in inputs.items() if isinstance(x, np.ndarray)}
    is_standard = node.domain == ""
    if is_standard and len(known) == len(inputs) and not node.op_type.startswith(_NEVER_FOLDED):
        return converters.evaluate(node, known)
    if is_standard and node.op_type in ("Shape", "Size"):
        [x] = inputs.values()
        if (shape := static_shape(x)) is not None:
            start, end = node.attributes.get_int("start"), node.attributes.get_int("end")
            measure = shape[start:end] if node.op_type == "Shape" else math.prod(shape)
            return [np.array(measure, np.int64)]
    if is_standard and node.op_type == "Resize":
        resized = _uneven_resize(converters.bb, node, inputs)
        if resized is not None:
            return [resized.values()]
    return converters.convert(node, {value: _as_expr(x) for value, x in inputs.items()})


def _uneven_resize(
    builder: relax.BlockBuilder, node: ir.Node, inputs: Mapping[ir.Value, _Result]
) -> Tensor | None:
    """Relax's operator is kept for enlarging by whole factors. For others it can be wrong."""
    x, scales, sizes = (
        None if value is None else inputs[value] for value in (input_at(node, i) for i in (0, 2, 3))
    )
    shape = static_shape(x)
    if not (
        shape and isinstance(scales, np.ndarray | None) and isinstance(sizes, np.ndarray | None)
    ):
        return None
    if "axes" not in node.attributes:
        factors = sizes / shape if sizes is not None and sizes.size else scales
        if not np.any(np.asarray(factors) % 1):
            return None
    return emit_resize(node, Tensor.stored(builder, builder.emit(x)), scales, sizes)


def _as_expr(result: _Result) -> relax.Expr:
    return constant(result) if isinstance(result, np.ndarray) else result
