"""Operators whose result is as long as the data says. That length becomes a symbolic size."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from tvm import relax, tirx

from calib.backends.tvm.expressions import constant, dtype_of, reshape, shape_of, tensor_type
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.nonzero import build_nonzero
from calib.backends.tvm.kernels.program import Program, as_expr
from calib.backends.tvm.sizes import Size, size_of

COUNTING = ("If", "NonMaxSuppression", "NonZero", "TopK", "Unique")


def is_counting(graph: ir.Graph) -> bool:
    return any(node.op_type in COUNTING for node in graph)


def new_size(builder: relax.BlockBuilder) -> tirx.Var:
    """A variable for a length. Sizes are put in order by name, so no other may have its name."""
    return tirx.Var(builder.get_unique_name("size"), "int64")


def as_size(builder: relax.BlockBuilder, number: relax.Expr) -> Size:
    """The one number that an int64 tensor holds, or zero if that is negative."""
    size, zero = new_size(builder), constant(np.zeros(1, np.int64))
    vector = builder.emit(relax.op.maximum(reshape(builder, number, [1]), zero))
    builder.match_cast(relax.op.tensor_to_shape(vector), relax.ShapeType([size]))
    return size_of(size)


def nonzero(builder: relax.BlockBuilder, x: relax.Expr) -> relax.Expr:
    """As in ONNX. TVM's own calls NumPy, so a library with it would not run without Python."""
    op, shape = relax.op, shape_of(x) or (1,)
    x = reshape(builder, x, shape)
    is_zero = op.logical_not(x) if dtype_of(x) == "bool" else op.equal(x, op.zeros_like(x))
    flags = builder.emit(op.astype(op.logical_not(is_zero), "uint8"))
    total = builder.emit(op.sum(op.astype(flags, "int64")))
    count = as_size(builder, total)
    places = tensor_type((len(shape), count), "int64")
    return builder.emit(
        call_plain(builder, build_nonzero(shape, count), "nonzero", [flags, total], places)
    )


def with_length_check(
    builder: relax.BlockBuilder, x: relax.Expr, shape: Sequence[Size]
) -> relax.Expr:
    """The tensor, once it is seen to have this shape. TVM takes a `match_cast` for a definition."""
    program = Program()
    program.parameter("x", shape_of(x), str(dtype_of(x)))
    tests = (as_expr(a) == as_expr(b) for a, b in zip(shape_of(x), shape, strict=True))
    program.require(tirx.all(*tests), "two tensors whose lengths the data decides do not match")
    return builder.emit(call_check(builder, program.finish(), "check_lengths", x))


def call_check(builder: relax.BlockBuilder, kernel: Kernel, name: str, x: relax.Expr) -> relax.Expr:
    """Call a kernel that only looks at `x`. In place, Relax neither copies for it nor drops it."""
    function = builder.add_func(kernel.function.without_attr("global_symbol"), name)
    return relax.call_tir_inplace(function, [*kernel.sizes, x], len(kernel.sizes), x.ty)


def call_plain(
    builder: relax.BlockBuilder,
    kernel: Kernel,
    name: str,
    arguments: Sequence[relax.Expr],
    result: relax.TensorType | list[relax.TensorType],
) -> relax.Expr:
    function = builder.add_func(kernel.function.without_attr("global_symbol"), name)
    return relax.call_tir(function, [*kernel.sizes, *arguments], result)
