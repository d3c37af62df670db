"""Trying each remedy on a layer, to see what the model's output would gain by it.

A layer is linear, so rounding its input another way changes its error by the layer's response to
the difference. No other model has to be built.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from calib.comparison.layers.probe import Effect, Probe
from calib.comparison.layers.records import (
    BY_CHANNEL,
    BY_TOKEN,
    FLOAT_INPUT,
    UNCLIPPED,
)
from calib.comparison.layers.tally import Tally, channel_axis
from calib.formats import Encoding
from calib.graph.rules import Layer
from calib.graph.session import Session
from calib.stats.histogram import Histogram


@dataclass
class Trials:
    """What came of one layer's trials, and the sizes that a picture of its trouble needs."""

    effects: dict[str, Effect] = field(default_factory=lambda: defaultdict(Effect))
    token_peaks: Histogram = field(default_factory=Histogram)
    results: Histogram = field(default_factory=Histogram)  # Their magnitudes.


def try_remedies(probe: Probe, tallies: Mapping[str, Tally]) -> dict[str, Trials]:
    """Run the samples once more, for these layers alone."""
    found = {name: Trials() for name in tallies}
    with ExitStack() as resources:
        alone = {name: resources.enter_context(_alone(x.layer)) for name, x in tallies.items()}
        for batch, seen in probe.batches("Trying remedies") if tallies else ():
            wanted = probe.float_outputs(batch)
            for name, tally in tallies.items():
                assert tally.encoding is not None
                x = np.nan_to_num(seen[name].input, posinf=0, neginf=0)
                usual, error = tally.encoding.restore(tally.encoding.round(x)), seen[name].error
                for remedy, rounded in _roundings(x, tally, tally.encoding):
                    [change] = alone[name]([(rounded - usual).astype(np.float32)])
                    outputs = probe.outputs_with(batch, name, error + change)
                    found[name].effects[remedy].update(outputs, wanted)
                real = probe.without_padding(batch, name, seen[name])
                found[name].token_peaks += _magnitudes(_token_peaks(tally.layer, real.input))
                found[name].results += _magnitudes(real.exact)
    return found


def _roundings(x: np.ndarray, tally: Tally, usual: Encoding) -> Iterator[tuple[str, np.ndarray]]:
    """The input as each remedy would leave it."""

    def within(low: np.ndarray, high: np.ndarray, symmetric: bool) -> np.ndarray:
        least, most = usual.format.levels
        span = 2 * np.maximum(-low, high) if symmetric else high - low
        step = np.where(span > 0, span, 1) / (most - least - symmetric)
        return np.rint(x / step) * step

    symmetric, layer = usual.format.symmetric, tally.layer
    yield UNCLIPPED, within(tally.lows.min(), tally.highs.max(), symmetric)
    along = [-1 if axis == channel_axis(layer, x) else 1 for axis in range(x.ndim)]
    yield BY_CHANNEL, within(tally.lows.reshape(along), tally.highs.reshape(along), symmetric)
    peaks = _token_peaks(layer, x)
    yield BY_TOKEN, within(0 * peaks, peaks, symmetric=bool(tally.lows.any()))
    yield FLOAT_INPUT, x


def _token_peaks(layer: Layer, x: np.ndarray) -> np.ndarray:
    """The greatest magnitude in each row of a dense layer, or in each sample of a convolution."""
    axes = tuple(range(1, x.ndim)) if layer.spatial_axes else channel_axis(layer, x)
    return np.abs(x).max(axes, keepdims=True, initial=0)


def _magnitudes(values: np.ndarray) -> Histogram:
    return Histogram.of(np.abs(values[np.isfinite(values)]))


def _alone(layer: Layer) -> Session:
    """The layer's product by itself, with float weights and no bias."""
    x, y = (ir.val(name, ir.DataType.FLOAT) for name in "xy")
    weights = ir.val("weights", const_value=ir.tensor(layer.weights, name="weights"))
    source = layer.node
    assert source.graph is not None
    node = ir.Node("", source.op_type, [x, weights], list(source.attributes.values()), outputs=[y])
    opsets = {"": source.graph.opset_imports[""]}
    graph = ir.Graph(
        [x], [y], nodes=[node], initializers=[weights], opset_imports=opsets, name="layer"
    )
    return Session(ir.Model(graph, ir_version=8), ["y"])
