"""An If that the data decides, with each branch as a function of what the If captures.

Left to itself, TVM computes both branches, and with them their checks. And if their bindings stand
in the If, its memory planner lets one use what only the other allocates.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from tvm import relax

from calib.backends.tvm.expressions import dtype_of, known_shape, tensor_type
from calib.backends.tvm.importer.counting import new_size
from calib.backends.tvm.sizes import Axis, Sizes, axes_in

# Imports a branch, given what stands for the captured tensors, and returns its results.
ImportBranch = Callable[[ir.Graph, Sequence[relax.Var]], list[relax.Expr]]


def emit_if(
    builder: relax.BlockBuilder,
    node: ir.Node,
    condition: relax.Expr,
    captured: Sequence[relax.Expr],
    axes: Sequence[Axis],
    import_branch: ImportBranch,
) -> list[relax.Expr]:
    """The If's results. `axes` are the symbolic sizes that its branches know from outside."""
    variables = [axis.variable for axis in axes]
    calls, shapes = [], []
    for side in ("then_branch", "else_branch"):
        tensors = [relax.Var("captured", x.ty) for x in captured]
        sizes = [relax.Var("sizes", relax.ShapeType(variables))] if axes else []
        with builder.function(builder.get_unique_name("branch"), tensors + sizes, private=True):
            results = import_branch(node.attributes[side].as_graph(), tensors)
            name = builder.emit_func_output(relax.Tuple(results))
        # No two functions may share a variable.
        builder.update_func(name, relax.utils.copy_with_new_vars(builder.get()[name]))
        call = name(*captured, *[relax.ShapeExpr(variables)] * len(sizes))
        calls.append(relax.SeqExpr([], call))
        shapes.append(list(map(known_shape, results)))
    chosen = builder.emit(relax.If(condition, *calls))
    results = [builder.emit(relax.TupleGetItem(chosen, index)) for index in range(len(shapes[0]))]
    return [_with_sizes(builder, x, a, b, axes) for x, a, b in zip(results, *shapes, strict=True)]


def _with_sizes(
    builder: relax.BlockBuilder,
    x: relax.Expr,
    first: Sizes | None,
    second: Sizes | None,
    axes: Sequence[Axis],
) -> relax.Expr:
    """The result with the sizes that both branches give it, and new ones where they differ."""
    if known_shape(x) is not None or first is None or second is None or len(first) != len(second):
        return x
    sizes = [
        a if a == b and set(axes_in(a)) <= set(axes) else new_size(builder)
        for a, b in zip(first, second, strict=True)
    ]
    return builder.match_cast(x, tensor_type(sizes, dtype_of(x)))
