"""Symbolic sizes in a form that TVM's passes on loops can reason about."""

from contextlib import suppress
from typing import Any

import tvm
from tvm import relax, tirx
from tvm_ffi import structural_map, structural_walk

from calib.backends.tvm.expressions import shape_expr
from calib.backends.tvm.sizes import axes_in, expression, free_axis, size_of, substituted, usual

_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod)
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, *_DIVISIONS)


def spelt_alike(function: Any) -> Any:
    """Normalise size expressions, as `FuseTIR` needs writers and readers to agree on them."""
    if isinstance(function, relax.Function):
        return structural_map(function, (relax.ShapeExpr, _in_normal_form))
    respelt = {}
    for x in function.params:
        if any(map(_is_formula, given := getattr(x.ty, "shape", ()))):
            shape = [expression(size_of(size)) for size in given]
            respelt[x] = tirx.decl_buffer(shape, x.dtype, x.name, layout=x.ty.layout)
    return substituted(function, respelt) if respelt else function


def with_plain_sizes(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Each size such as `(height + 1) // 2` becomes a variable, which the tensor passed defines.

    Otherwise TVM cannot prove that a loop just covers its axis, and refuses to nest stages.
    """
    sizes = [size for x in function.params for size in getattr(x.ty, "shape", ())]
    formulas = dict.fromkeys(map(size_of, filter(_is_formula, sizes)))
    names = {size: expression(free_axis("size", usual(size))) for size in formulas}

    def named(formula: tirx.Expr) -> tirx.Expr:
        with suppress(KeyError):
            if formula.ty.dtype == "int64":
                return names[size_of(formula)]
        return formula

    return structural_map(function, (_ARITHMETIC, named), order="pre") if names else function


def divides_by_data(function: tirx.PrimFunc) -> bool:
    """Whether the function divides by a value from the data, which once lowered may look like a
    size.
    """
    divisors: list[tirx.Expr] = []
    structural_walk(function.body, (_DIVISIONS, lambda each: divisors.append(each.b)))
    try:
        list(map(size_of, divisors))
    except KeyError:
        return True
    return False


def with_plain_division(body: tirx.Stmt) -> tirx.Stmt:
    """Make division by a symbolic size truncate, since the index is never negative.

    TVM cannot prove that, and its floor division grows exponentially with nesting.
    """

    def truncating(division: tirx.FloorDiv | tirx.FloorMod) -> tirx.Expr:
        with suppress(KeyError):
            if division.ty.dtype == "int64" and axes_in(size_of(division.b)):
                kind = tirx.Div if isinstance(division, tirx.FloorDiv) else tirx.Mod
                return kind(division.a, division.b)
        return division

    return structural_map(body, (_DIVISIONS, truncating), order="post")


def _in_normal_form(shape: relax.ShapeExpr) -> relax.ShapeExpr:
    with suppress(KeyError):
        if any(map(_is_formula, shape.values)):
            return shape_expr(list(map(size_of, shape.values)))
    return shape


def _is_formula(size: tirx.Expr) -> bool:
    return not isinstance(size, tirx.IntImm | tvm.ir.Var)
