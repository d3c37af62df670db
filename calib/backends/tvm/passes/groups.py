"""A group is the operators that one kernel computes. Between passes it is a private function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from tvm import relax, tirx

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import dtype_of, shape_of, tensor_type, with_arguments
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.passes.blocks import FUSED
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.tensors import Order, Tensor, inverse, row_major
from calib.backends.tvm.sizes import axes_in

LAYER = "calib.layer"  # The attribute of a kernel's PrimFunc. It holds the group's kind.

Watcher = Callable[[str, tirx.PrimFunc], object]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


class Group(Protocol):
    @property
    def name(self) -> str:
        """What profiles call it."""

    @property
    def kind(self) -> str:
        """Which kernel it is, such as `"int8"` or `"attention"`."""

    @property
    def inputs(self) -> Sequence[relax.Expr]:
        """What it reads of the block that it was found in, apart from weights."""

    @property
    def order(self) -> Order:
        """The layout that the kernel writes."""

    def input_orders(self, inputs: Sequence[Tensor]) -> Sequence[Order]:
        """The layout in which the kernel reads each input, given how it lies now."""

    def emit(self, inputs: Sequence[Tensor], cpu: Cpu, name: str) -> relax.Expr:
        """Call the kernel, and return its result in memory."""


def outline(
    flow: Dataflow,
    result: relax.Var,
    inputs: Mapping[relax.Expr, Order],
    order: Order,
    name: str,
) -> relax.Function:
    """The bindings from `inputs` to `result` as a function, with each tensor in a given layout."""
    builder = relax.BlockBuilder()
    parameters = [
        relax.Var("x", tensor_type([shape_of(x)[axis] for axis in axes], dtype_of(x)))
        for x, axes in inputs.items()
    ]

    def permuted(x: relax.Expr, axes: Sequence[int]) -> relax.Expr:
        is_plain = tuple(axes) == row_major(len(axes))
        return x if is_plain else builder.emit(relax.op.permute_dims(x, list(axes)))

    def copy(x: relax.Expr) -> relax.Expr:
        if isinstance(fields := flow.values.get(x, x), relax.Tuple):
            return relax.Tuple(list(map(copy, fields.fields)))
        x = x if x in copies else flow.resolve(x)
        if x not in copies and x in flow.values:
            call = flow.values[x]
            copies[x] = builder.emit(with_arguments(call, list(map(copy, call.args))))
        return copies.get(x, x)

    # A size such as `past + tokens` does not tell its parts, so they are passed as a last shape.
    free = [axis.variable for axis in axes_in(*(n for x in (*inputs, result) for n in shape_of(x)))]
    sizes = [relax.Var("sizes", relax.ShapeType(free))] if free else []
    with builder.function("group", parameters + sizes, {FUSED: name}, private=True):
        with builder.dataflow():
            pairs = zip(inputs.items(), parameters, strict=True)
            copies = {x: permuted(parameter, inverse(axes)) for (x, axes), parameter in pairs}
            output = builder.emit_output(permuted(copy(result), order))
        builder.emit_func_output(output)
    return builder.get()["group"]


def call_outlined(
    builder: relax.BlockBuilder, function: relax.Function, arguments: Sequence[relax.Expr]
) -> relax.Call:
    sizes = [relax.ShapeExpr(each.ty.values) for each in function.params[len(arguments) :]]
    own = relax.utils.copy_with_new_vars(function) if sizes else function
    return builder.add_func(own, "group")(*arguments, *sizes)


def in_callers_sizes(function: relax.Function, call: relax.Call) -> relax.Function:
    """The outlined function, with the symbolic variables that the call gives it."""
    if not call.args or not isinstance(sizes := call.args[-1], relax.ShapeExpr):
        return function
    pairs = zip(function.params[-1].ty.values, sizes.values, strict=True)
    return function.bind_symbolic_vars(dict(pairs))


@contextmanager
def watching_kernels(watcher: Watcher) -> Iterator[None]:
    """In this block, tell `watcher` the name and function of each kernel that a pass calls."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def call_kernel(
    builder: relax.BlockBuilder,
    kernel: Kernel,
    kind: str,
    arguments: Sequence[relax.Expr],
    result: relax.TensorType,
    name: str,
) -> relax.Expr:
    function = kernel.function.without_attr("global_symbol").with_attr(LAYER, kind)
    symbol = builder.add_func(function, f"layer_{kind}")  # Equal functions are added once.
    if watcher := _watcher.get():
        watcher(symbol.name_hint, function)
    return builder.emit(relax.call_tir(symbol, [*kernel.sizes, *arguments], result), name)
