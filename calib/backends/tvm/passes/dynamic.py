"""Recognising the per-row dynamic quantization of a dense layer's input, from `plan.dynamic`."""

from typing import NamedTuple

from tvm import relax

from calib.backends.tvm.passes.dataflow import Dataflow
from calib.formats import Encoding
from calib.graph.patterns import factors_of


class RowRounding(NamedTuple):
    source: relax.Expr
    least_peak: float
    encoding: Encoding


def find_row_rounding(flow: Dataflow, levels: relax.Expr, peaks: relax.Expr) -> RowRounding | None:
    """Match `levels = quantize(x / peaks)`, where `peaks = maximum(max(abs(x)), least)`."""
    rounding, bounding = flow.call(levels, "quantize"), flow.call(peaks, "maximum")
    if rounding is None or bounding is None or (encoding := flow.encoding(rounding)) is None:
        return None
    quotient, least = flow.operands(rounding.args[0], "Div"), flow.number(bounding.args[1])
    if not quotient or quotient[1] != flow.resolve(peaks) or least is None or not least > 0:
        return None
    after, largest = _unscaled(flow, bounding.args[0])
    reduced = flow.operands(largest, "ReduceMax")
    before, sizes = _unscaled(flow, reduced[0]) if reduced else (0, largest)
    measuring = flow.call(sizes, "abs")
    if measuring is None or before <= 0 or before * after != 1:
        return None
    is_own = flow.resolve(measuring.args[0]) == quotient[0]
    return RowRounding(quotient[0], least, encoding) if is_own else None


def _unscaled(flow: Dataflow, x: relax.Expr) -> tuple[float, relax.Expr]:
    """Split off a constant factor, as the importer puts on both sides of a maximum."""
    number, tensors = factors_of(flow, x)
    return (number, tensors[0]) if len(tensors) == 1 else (1, x)
