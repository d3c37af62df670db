"""The `main` of a library: it tests the shapes of its inputs, and calls the function for them."""

import functools
from collections.abc import Sequence

import tvm
from tvm import relax, tirx

from calib.backends.tvm.coverage import REFUSAL
from calib.backends.tvm.importer.free_graph import ANY_SHAPE, Accepted
from calib.backends.tvm.kernels.program import Program
from calib.backends.tvm.passes.groups import LAYER
from calib.backends.tvm.sizes import (
    Axis,
    Size,
    Sizes,
    alone,
    axes_in,
    evaluate,
    expression,
    free_axis,
    from_terms,
    terms_of,
)
from calib.signature import TensorSpec

USUAL_SHAPE, SHAPE_CHECK = "usual_shape", "check_shapes"
_MOST_ELEMENTS = 2**31 - 2**16  # Kernels count in int32, and may look a little past the end.


def with_entry(
    module: tvm.IRModule, usual: Sequence[TensorSpec], accepted: Accepted
) -> tvm.IRModule:
    """Add a `main` that checks shapes and calls the specialised or the general function.

    The module may have either or both. The VM stores their equal constants once.
    """
    builder = relax.BlockBuilder(module)
    callees = [module.get_global_var(x) for x in (ANY_SHAPE, USUAL_SHAPE) if x in module]
    check = _shape_check(usual, accepted).without_attr("global_symbol").with_attr(LAYER, "check")
    inputs = [
        relax.Var(f"input{index}", relax.TensorType(ndim=len(x.shape or ()), dtype=x.dtype.name))
        for index, x in enumerate(usual)
    ]
    with builder.function("main", inputs, pure=False):
        call = relax.Call(builder.add_func(check, SHAPE_CHECK), inputs)
        is_usual = builder.emit(call)
        # Even with one function there is a choice, or TVM would drop the check as unused.
        result = relax.If(is_usual, callees[-1](*inputs), callees[0](*inputs))
        builder.emit_func_output(builder.emit(result))
    return builder.get()


def _shape_check(usual: Sequence[TensorSpec], accepted: Accepted) -> tirx.PrimFunc:
    """A function that refuses shapes that are not accepted, and returns whether they are opt."""
    program = Program()
    given: list[tuple[Size, Size, int]] = []  # Each axis's actual, required and opt length.
    for spec, shape in zip(usual, accepted.shapes, strict=True):
        lengths = [free_axis("length") for _ in shape]
        program.parameter("input", lengths, spec.dtype.name)
        given += zip(lengths, shape, map(int, spec.shape or ()), strict=True)
    values: dict[Axis, Size] = {}
    for length, wanted, _ in reversed(given):
        values.update({axis: length for axis in axes_in(wanted) if alone(axis) == wanted})

    def actual(size: Size) -> tirx.Expr:
        return expression(evaluate(size, values.__getitem__))

    message = f"{REFUSAL} {_describe(usual, accepted)}"
    for length, wanted, _ in given:
        program.require(expression(length) == actual(wanted), message)
    for size in accepted.not_negative:
        program.require(actual(size) >= 0, message)
    for size in accepted.zero:
        program.require(actual(size) == 0, message)
    for volume in accepted.volumes:
        too_large = f"{REFUSAL} inputs for which each of its tensors has under 2**31 elements"
        program.require(actual(volume) <= _MOST_ELEMENTS, too_large)
    tests = (expression(length) == expected for length, _, expected in given)
    return program.finish(functools.reduce(tirx.And, tests, tirx.const(True))).function


def _describe(usual: Sequence[TensorSpec], accepted: Accepted) -> str:
    alike: dict[Sizes, list[str]] = {}
    for spec, shape in zip(usual, accepted.shapes, strict=True):
        alike.setdefault(shape, []).append(repr(spec.name))
    shapes = "; ".join(f"{list(shape)} for {_listed(names)}" for shape, names in alike.items())
    conditions = [_relation(size, "==") for size in accepted.zero]
    conditions += [_relation(size, ">=") for size in accepted.not_negative]
    return f"the shape {shapes}" + (f", where {' and '.join(conditions)}" if conditions else "")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]}"


def _relation(size: Size, sign: str) -> str:
    """The condition `size >= 0` or `size == 0` as readable text, with no negative terms."""
    left = from_terms(term for term in terms_of(size).items() if term[1] > 0)
    right = left - size
    return (
        f"{right} {sign.replace('>', '<')} {left}"
        if isinstance(left, int)
        else f"{left} {sign} {right}"
    )
