"""Recognising the few operators that TVM's ONNX front end lowers to TIR at once.

A guess at the operator counts only if lowering it gives the very function that the module calls.
"""

import string
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx, topi

from calib.graph.relax.symbols import dimensions
from calib.graph.relax.writer import UntranslatableError

# The operator, and the arguments from which `call_te` lowers it as the front end does.
_Guess = tuple[relax.Call, tuple[Any, ...]]
_MOST_GUESSES = 1000


def as_operator(call: relax.Call, module: tvm.IRModule) -> relax.Call:
    """The call as one of Relax's own operators, if it is a `call_tir`."""
    if not getattr(call.op, "name", "").startswith("relax.call_tir"):
        return call
    name, function = call.args[0].name_hint, module[call.args[0]]
    guess = _GUESSES.get(name.rstrip(string.digits))
    guesses = guess(call, _last_store(function)) if guess else ()
    for operator, lowering in islice(guesses, _MOST_GUESSES):
        builder = relax.BlockBuilder()
        lowered = builder.call_te(*lowering).args[0]
        if tvm_ffi.structural_equal(builder.get()[lowered], function, map_free_vars=True):
            return operator
    raise UntranslatableError(
        f"runs the TIR function {name!r}, which calib cannot look into; "
        "give the module as it is before LegalizeOps"
    )


def _last_store(function: tirx.PrimFunc) -> Any:
    statement = function.body
    while (
        inner := getattr(statement, "block", None) or getattr(statement, "body", None)
    ) is not None:
        statement = inner
    return statement


def _sizes(call: relax.Call) -> Iterator[tuple[Any, Any]]:
    """For each axis, the length in the first operand and in the result."""
    return zip(dimensions(call.args[1][0].ty) or (), dimensions(call.ty) or (), strict=False)


def _whole_numbers(expressions: Iterator[Any]) -> list[int]:
    """The expressions as integers, or an empty list unless all are constant."""
    numbers = list(map(tvm.sym.Analyzer().simplify, expressions))
    return [x.value for x in numbers] if all(isinstance(x, tirx.IntImm) for x in numbers) else []


def _padding(mode: str, lower: Any, *more: str) -> Callable[[relax.Call, Any], Iterator[_Guess]]:
    def guesses(call: relax.Call, store: Any) -> Iterator[_Guess]:
        x = call.args[1][0]
        growth = _whole_numbers(after - before for before, after in _sizes(call))
        filling = getattr(getattr(store, "value", None), "args", None)
        value = getattr(filling[-1], "value", 0) if filling else 0
        # Padding is most often even, or all at the end.
        shares = (dict.fromkeys([g // 2, *range(min(g, 0), max(g, 0) + 1)]) for g in growth)
        for before in product(*shares) if growth and isinstance(value, int | float) else ():
            after = [total - first for total, first in zip(growth, before, strict=True)]
            widths = [width for pair in zip(before, after, strict=True) for width in pair]
            rest = [value] if mode == "constant" else more
            yield relax.op.nn.pad(x, widths, mode, value), (lower, x, list(before), after, *rest)

    return guesses


def _tiling(call: relax.Call, store: Any) -> Iterator[_Guess]:
    x = call.args[1][0]
    if repeats := _whole_numbers(after // before for before, after in _sizes(call)):
        yield relax.op.tile(x, repeats), (topi.tile, x, repeats)


def _einsum(call: relax.Call, store: Any) -> Iterator[_Guess]:
    def loads(term: Any) -> list[Any]:
        return loads(term.a) + loads(term.b) if hasattr(term, "a") else [term]

    operands = list(call.args[1].fields)
    factors = loads(getattr(store, "value", None))[-len(operands) :]
    indices = [[str(i) for i in getattr(each, "indices", ())] for each in (*factors, store)]
    names = dict.fromkeys(name for each in indices for name in each)
    letters = dict(zip(names, string.ascii_letters, strict=False))
    *read, written = ("".join(letters[name] for name in each) for each in indices)
    if [len(each) for each in read] == [x.ty.ndim for x in operands]:
        equation = f"{','.join(read)}->{written}"
        yield relax.op.einsum(operands, equation), (topi.einsum, equation, *operands)


_GUESSES: dict[str, Callable[[relax.Call, Any], Iterator[_Guess]]] = {
    "pad": _padding("constant", topi.nn.pad),
    "mirror_pad": _padding("reflect", topi.nn.mirror_pad, "REFLECT"),
    "replicate_pad": _padding("replicate", topi.nn.replicate_pad),
    "circular_pad": _padding("circular", topi.nn.circular_pad),
    "tile": _tiling,
    "einsum": _einsum,
}
