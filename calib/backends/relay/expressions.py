"""Small helpers for reading and rewriting Relay expressions."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import relay

Rule = Callable[[relay.Call, relay.Call], relay.Expr | None]


def op_name(expr: relay.Expr) -> str | None:
    """The name of the operator that the expression calls, if it calls one."""
    calls_op = isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.Op)
    return expr.op.name if calls_op else None


def node_name(call: relay.Call) -> str | None:
    """The name of the ONNX node that the call came from."""
    source = getattr(call.span, "source_name", None)
    return None if source is None else str(source.name)


def shape_of(typed: relay.Expr) -> list[int]:
    return [int(size) for size in typed.checked_type.shape]


def attributes(call: relay.Call) -> dict[str, object]:
    return {str(key): call.attrs[key] for key in call.attrs.keys()}  # noqa: SIM118 (not a dict)


def value_of(expr: relay.Expr) -> np.ndarray | None:
    """The array of a constant."""
    return expr.data.numpy() if isinstance(expr, relay.Constant) else None


def single_value(expr: relay.Expr) -> float | None:
    """The number that every element of a constant holds."""
    array = value_of(expr)
    return array.flat[0].item() if array is not None and np.unique(array).size == 1 else None


def calls(mod: tvm.IRModule) -> list[relay.Call]:
    """The operator calls of the main function, each after those that it reads."""
    found: list[relay.Expr] = []
    relay.analysis.post_order_visit(mod["main"], found.append)
    return list(filter(op_name, found))


def rewrite(mod: tvm.IRModule, rule: Rule) -> tvm.IRModule:
    """Replace each call by `rule(call with new arguments, typed original)`, unless that is None."""
    return rewrite_typed(relay.transform.InferType()(mod), rule)


def rewrite_typed(mod: tvm.IRModule, rule: Rule) -> tvm.IRModule:
    """The same, for a rule that knows this module's calls: inferring types makes new ones."""
    mutator = relay.ExprMutator()
    for typed in calls(mod):  # In this order the mutator never recurses far.
        call = mutator.visit(typed)
        replacement = rule(call, typed)
        mutator.memo_map[typed] = call if replacement is None else replacement
    mod["main"] = mutator.visit(mod["main"])
    return relay.transform.InferType()(mod)


def readers(mod: tvm.IRModule) -> dict[relay.Expr, set[relay.Expr]]:
    """The expressions of the main function that read each one. The function reads its result."""
    found: dict[relay.Expr, set[relay.Expr]] = defaultdict(set)

    def visit(expr: relay.Expr) -> None:
        for part in _parts(expr):
            found[part].add(expr)

    relay.analysis.post_order_visit(mod["main"], visit)
    return found


def _parts(expr: relay.Expr) -> Sequence[relay.Expr]:
    if isinstance(expr, relay.Call):
        return expr.args
    if isinstance(expr, relay.Tuple):
        return expr.fields
    if isinstance(expr, relay.Let):
        return [expr.value, expr.body]
    return [expr.body] if isinstance(expr, relay.Function) else []
