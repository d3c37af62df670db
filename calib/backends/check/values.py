"""The values from which test inputs are drawn. They come from statistics, never from a sample."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from calib.calibration import Calibration
from calib.graph.editing import name_of, operator
from calib.graph.operators import Role, role
from calib.graph.rules import is_random
from calib.stats import TensorStatistics

_VALUES = 1024
_KEEP_VALUES = ("Cast", "Concat", "Expand", "Identity", "Slice", "Split")


def probe_values(graph: ir.Graph, calibration: Calibration) -> dict[str, list[float]] | None:
    """For each input, equally likely values. `None` for a random model or one that takes text."""
    if any(map(is_random, graph.all_nodes())):
        return None
    if any(spec.dtype.kind in "OSU" for spec in calibration.inputs):
        return None
    values = {name_of(value): value for value in graph.inputs}
    return {
        spec.name: (_integers if spec.dtype.kind in "biu" else _floats)(
            values[spec.name], calibration
        )
        for spec in calibration.inputs
    }


def _floats(value: ir.Value, calibration: Calibration) -> list[float]:
    for name in map(name_of, _same_values(value)):  # A half-precision input is measured once cast.
        if (statistics := calibration.statistics.get(name)) and statistics.histogram.keys.size:
            return _quantiles(statistics)
    return np.linspace(*calibration.ranges.get(name_of(value), (0, 1)), _VALUES).tolist()


def _integers(value: ir.Value, calibration: Calibration) -> list[float]:
    """Test values for an integer input: valid token IDs, measured pixels, or else ones."""
    rows = [
        table.shape[node.attributes.get_int("axis", 0)]
        for indices in _same_values(value)
        for node, position in indices.uses()
        if operator(node) == "Gather" and position == 1
        if (table := node.inputs[0]) is not None and table.is_initializer() and table.shape
    ]
    if tokens := min((count for count in rows if isinstance(count, int)), default=0):
        assert value.dtype is not None
        if value.dtype.is_integer():
            return np.linspace(0, min(tokens - 1, value.dtype.max), _VALUES).round().tolist()
    if value.dtype in (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.INT16):
        return np.round(_floats(value, calibration)).tolist()
    return [1]


def _quantiles(statistics: TensorStatistics) -> list[float]:
    lower, upper, counts = statistics.bins()
    shares = (np.arange(_VALUES) + 0.5) / _VALUES
    bins = np.searchsorted(np.cumsum(counts), shares * counts.sum())
    # The edge nearer to zero, since that is where whole numbers lie, such as a mask's ones.
    return np.where(lower < 0, upper, lower)[bins].tolist()


def _same_values(value: ir.Value) -> Iterator[ir.Value]:
    """The tensor, and those that only cut, rearrange or cast it."""
    seen, waiting = {value}, [value]
    while waiting:
        yield (value := waiting.pop(0))
        for node, position in value.uses():
            keeps = role(node) is Role.MOVE or operator(node) in _KEEP_VALUES
            if keeps and (position == 0 or node.op_type == "Concat"):
                waiting += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
