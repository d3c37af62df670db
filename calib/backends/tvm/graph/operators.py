"""Every operator that is not a layer: which inputs to put in memory first, and in what layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from tvm import relax

from calib.backends.rewrites.guards import REFUSE_NAN
from calib.backends.tvm.graph.converters import Converters
from calib.backends.tvm.graph.tensors import Order, Tensor, constant, row_major, static_shape

# A constant, a tensor of static shape, or anything else that TVM can hold.
Operand: TypeAlias = np.ndarray | Tensor | relax.Expr

# These read each element once, unless they broadcast, so their inputs can stay formulas.
_ELEMENTWISE = frozenset(
    """Abs Add And Cast Ceil Clip Concat Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish LeakyRelu Less LessOrEqual Log Max Min Mish Mul Neg Not Or Pad Pow PRelu
    Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Sqrt Sub Sum Tanh Where""".split()  # noqa: SIM905
)
_RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
# These pick elements without changing them, so they run on uint8.
_SELECTIONS = frozenset({"Gather", "MaxPool", "GlobalMaxPool", "Slice", "Split"})
# These are vectorised along the last axis of their inputs, which must be contiguous.
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})


def emit_operator(
    converters: Converters, node: ir.Node, inputs: Mapping[ir.Value, Operand]
) -> Sequence[Operand]:
    """The node's outputs, which stay formulas for their readers to fuse."""
    first = inputs.get(node.inputs[0]) if node.inputs and node.inputs[0] is not None else None
    tensors = [operand for operand in inputs.values() if isinstance(operand, Tensor)]
    grid = None
    if isinstance(first, Tensor):
        if node.op_type == "Transpose":
            return [first.transposed(node.attributes.get_ints("perm", range(first.rank)[::-1]))]
        is_static = all(item is first or isinstance(item, np.ndarray) for item in inputs.values())
        if is_static and node.op_type in _RESHAPES:
            return [_reshape(converters, node, inputs, first)]
        if is_static and node.op_type in _SELECTIONS:
            grid = first.grid

    def read(operand: Operand) -> relax.Expr:
        if not isinstance(operand, Tensor):
            return as_expr(operand)
        if node.op_type in _PRODUCTS:
            return _contiguous(operand)
        if node.op_type not in _ELEMENTWISE or _is_broadcast(node, operand, inputs):
            operand.settle()
        return operand.elements() if grid is not None and operand is first else operand.values()

    def wrap(output: relax.Expr) -> Operand:
        shape = None if output is None else static_shape(output)
        if shape is None:
            return output
        if node.op_type == REFUSE_NAN:
            return Tensor.stored(converters.bb, converters.bb.emit(output))
        order = _inherited_order([] if node.op_type in _PRODUCTS else tensors, len(shape))
        return replace(Tensor.computed(converters.bb, output, order), grid=grid)

    outputs = converters.convert(node, {value: read(operand) for value, operand in inputs.items()})
    return [wrap(output) for output in outputs]


def as_expr(operand: Operand) -> relax.Expr:
    """The operand as ONNX defines it: dequantized, and row-major in memory."""
    if isinstance(operand, Tensor):
        return _contiguous(operand)
    return constant(operand) if isinstance(operand, np.ndarray) else operand


def _contiguous(tensor: Tensor) -> relax.Expr:
    return tensor.dequantized().store(row_major(tensor.rank))


def _reshape(
    converters: Converters, node: ir.Node, inputs: Mapping[ir.Value, Operand], x: Tensor
) -> Tensor:
    """TVM's converter works out the shape, and what it emits for that is dead code."""
    data = x.store(row_major(x.rank))
    exprs = {value: data if operand is x else as_expr(operand) for value, operand in inputs.items()}
    shape = static_shape(converters.convert(node, exprs)[0])
    assert shape is not None
    return x.reshaped(shape)


def _is_broadcast(node: ir.Node, tensor: Tensor, inputs: Mapping[ir.Value, Operand]) -> bool:
    shapes = [item.shape for item in inputs.values() if isinstance(item, Tensor | np.ndarray)]
    return node.op_type != "Concat" and math.prod(tensor.shape) < max(map(math.prod, shapes))


def _inherited_order(tensors: Sequence[Tensor], rank: int) -> Order:
    """The layout of the largest input; among equals, one that is already transposed."""
    plain = row_major(rank)
    peers = [tensor for tensor in tensors if tensor.rank == rank]
    leader = max(peers, key=lambda t: (math.prod(t.shape), t.order != plain), default=None)
    return plain if leader is None else leader.order
