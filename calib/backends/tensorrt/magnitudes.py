"""How large and how small a graph's tensors get, as far as a calibration tells."""

import math

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.values import array_of
from calib.calibration import Calibration
from calib.graph.editing import input_at, made_by, operator
from calib.graph.operators import Role, role


class Magnitudes:
    """Tensor magnitudes, ignoring infinities. Where nothing is known, the worst case is assumed."""

    def __init__(self, calibration: Calibration) -> None:
        self._statistics, self._ranges = calibration.statistics, calibration.ranges

    def largest(self, value: ir.Value | None) -> float:
        """The largest magnitude, or infinity if nothing tells it."""
        if (array := array_of(value)) is not None:
            return float(np.max(np.abs(array), where=np.isfinite(array), initial=0))
        if (extremes := self._extremes(value)) is not None:
            return max(map(abs, extremes))
        node = None if value is None else value.producer()
        # Pre-scaled queries and dequantized weights have no statistics, but are products of known
        # tensors.
        if node is not None and (operator(node) == "Mul" or _restores_constant(node)):
            factors = [self.largest(each) for each in node.inputs[:2]]
            return math.inf if math.inf in factors else math.prod(factors)
        source = _passed_on(value)
        return math.inf if source is None else self.largest(source)

    def smallest(self, value: ir.Value) -> float:
        """The smallest magnitude above zero, or 0 if nothing tells it."""
        array = array_of(value)
        if array is None:
            if (statistics := self._statistics.get(value.name or "")) is None:
                return 0.0
            array, _, _ = statistics.bins()
        return float(np.min(np.abs(array), where=array != 0, initial=math.inf))

    def is_never_negative(self, value: ir.Value) -> bool:
        statistics = self._statistics.get(value.name or "")
        return statistics is not None and statistics.low >= 0

    def terms(self, node: ir.Node) -> float:
        """How many values a pooling or a reduction adds up for each result."""
        if window := node.attributes.get_ints("kernel_shape"):
            return math.prod(window)
        operand = node.inputs[0]
        sizes = [
            self._statistics.get((each and each.name) or "")
            for each in (_before_rounding(operand) or operand, node.outputs[0])
        ]
        return sizes[0].size / max(sizes[1].size, 1) if sizes[0] and sizes[1] else math.inf

    def _extremes(self, value: ir.Value | None) -> tuple[float, ...] | None:
        """The ends of both the range, which may be clipped, and the statistics, which are
        unrescaled.
        """
        name = (value and value.name) or ""
        statistics = self._statistics.get(name)
        seen = (statistics.low, statistics.high) if statistics else ()
        return (*seen, *self._ranges.get(name, ())) or None


def _restores_constant(node: ir.Node) -> bool:
    return operator(node) == "DequantizeLinear" and array_of(node.inputs[0]) is not None


def _before_rounding(value: ir.Value | None) -> ir.Value | None:
    dequantize = made_by(value, "DequantizeLinear")
    quantize = dequantize and made_by(dequantize.inputs[0], "QuantizeLinear")
    return quantize.inputs[0] if quantize else None


def _passed_on(value: ir.Value | None) -> ir.Value | None:
    """The tensor that this one only quantizes, rearranges or pads with zeros."""
    node = None if value is None else value.producer()
    if node and (role(node) is Role.MOVE or (operator(node) == "Pad" and not input_at(node, 2))):
        return node.inputs[0]
    return _before_rounding(value)
