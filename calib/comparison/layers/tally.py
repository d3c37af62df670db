"""What the samples have shown of one layer."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from calib.comparison.layers.probe import Effect, Seen
from calib.comparison.layers.records import Distribution
from calib.formats import Encoding
from calib.graph.editing import name_of
from calib.graph.operators import rule_of
from calib.graph.rules import Layer
from calib.metrics import Sqnr
from calib.stats.histogram import Histogram

_BINS = 64


@dataclass(eq=False)
class Tally:
    """One layer's sums so far. `encoding` is that of its input in w8a8, if it can have one."""

    layer: Layer
    encoding: Encoding | None
    own: Sqnr = field(default_factory=Sqnr)
    effect: Effect = field(default_factory=Effect)
    multiply_adds: float = 0.0
    inputs: int = 0
    clipped: int = 0
    histogram: Histogram = field(default_factory=Histogram)  # Of its input.
    # The extremes of each of the input's channels. Every range includes zero.
    lows: np.ndarray = field(default_factory=lambda: np.zeros((), np.float32))
    highs: np.ndarray = field(default_factory=lambda: np.zeros((), np.float32))

    def add(self, seen: Seen) -> None:
        x, exact, rounded = seen
        if formula := rule_of(self.layer.node).multiply_adds:
            self.multiply_adds += formula(
                self.layer.node, lambda value: x.size if value is self.layer.input else exact.size
            )
        if rounded is not None:
            self.own.update(rounded, exact)
        if self.encoding:
            (low, high), half_step = self.encoding.limits, self.encoding.scale / 2
            self.clipped += int(np.count_nonzero((x < low - half_step) | (x > high + half_step)))
            self.inputs += x.size
            is_finite = np.isfinite(x)
            self.histogram += Histogram.of(x[is_finite])
            others = _all_but_channels(self.layer, x)
            self.lows = np.minimum(self.lows, x.min(others, initial=0, where=is_finite))
            self.highs = np.maximum(self.highs, x.max(others, initial=0, where=is_finite))

    def distribution(self) -> Distribution | None:
        lower, upper, counts = self.histogram.bins()
        if self.encoding is None or not counts.size:
            return None
        low, high = map(float, self.encoding.limits)
        span = [min(float(lower[0]), low), max(float(upper[-1]), high)]
        # The count below each new edge, with values spread evenly inside the old bins.
        above = np.cumsum(counts)
        knots = np.ravel([lower, upper], "F"), np.ravel([above - counts, above], "F")
        below = np.interp(np.linspace(span[0], span[1], _BINS + 1)[1:-1], *knots)
        binned = np.diff([0, *below, above[-1]]).round(2).tolist()
        tensor, layer = name_of(self.layer.input), name_of(self.layer.node)
        return Distribution(tensor, layer, span, binned, [low, high])


def channel_axis(layer: Layer, x: np.ndarray) -> int:
    """The axis of a layer's input along which its weights differ."""
    return 0 if layer.node.attributes.get_int("transA", 0) else x.ndim - 1 - layer.spatial_axes


def _all_but_channels(layer: Layer, x: np.ndarray) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis != channel_axis(layer, x))
