"""Reading and rewriting Relay expressions, and the names by which their tensors go."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import relay

from calib.backends.relay.expressions import op_name
from calib.backends.relay.library import host_target
from calib.errors import ModelError

# What `relay.quantize` can multiply in integers.
LAYERS = ("nn.conv1d", "nn.conv2d", "nn.dense", "nn.batch_matmul")


@contextmanager
def running_passes(action: str, target: tvm.target.Target | None = None) -> Iterator[None]:
    """Run passes at level 3, below which Relay silently skips BatchNorm folding."""
    try:
        with target or host_target(), tvm.transform.PassContext(opt_level=3):
            yield
    except tvm.TVMError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ModelError(f"Relay could not {action}: {cause}") from error


def typed(function: relay.Function) -> tvm.IRModule:
    return relay.transform.InferType()(tvm.IRModule.from_expr(function))


def nodes(function: relay.Function) -> list[Any]:
    """Every expression, each after its operands."""
    found: list[Any] = []
    relay.analysis.post_order_visit(function.body, found.append)
    return found


def layers(function: relay.Function) -> list[relay.Call]:
    return [node for node in nodes(function) if op_name(node) in LAYERS]


def rewrite_calls(function: relay.Function, rule: Callable[[Any, list[Any]], Any]) -> Any:
    """Replace each call by `rule(call, its rewritten operands)`."""

    class Rewriter(relay.ExprMutator):
        def visit_call(self, call: relay.Call) -> Any:
            return rule(call, [self.visit(operand) for operand in call.args])

    rewriter = Rewriter()
    for node in nodes(function):  # Operands first, or a deep model would exhaust the stack.
        rewriter.visit(node)
    return relay.Function(function.params, rewriter.visit(function.body), attrs=function.attrs)


def call_again(call: relay.Call, operands: list[Any], name: str | None = None) -> relay.Call:
    span = call.span if name is None else tvm.ir.Span(tvm.ir.SourceName(name), 0, 0, 0, 0)
    return relay.Call(call.op, operands, call.attrs, span=span)


def name_calls(function: relay.Function) -> relay.Function:
    """Name the calls `nn.relu#0`, `nn.relu#1` and so on, in spans, which annotation keeps."""
    seen: Counter[str] = Counter()

    def name(call: relay.Call, operands: list[Any]) -> relay.Call:
        kind = op_name(call) or "call"
        seen[kind] += 1
        return call_again(call, operands, f"{kind}#{seen[kind] - 1}")

    return rewrite_calls(function, name)


def name_of(expr: Any) -> str | None:
    if isinstance(expr, relay.Var):
        return expr.name_hint
    if isinstance(expr, relay.TupleGetItem):
        return f"{name_of(expr.tuple_value)}[{expr.index}]"
    span = expr.span if isinstance(expr, relay.Call) else None
    return span.source_name.name if span is not None and span.source_name else None
