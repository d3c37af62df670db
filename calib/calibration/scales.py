"""A calibration's scales and zero-points, for a backend's graph or as plain data."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

import calib
from calib.calibrators import Range
from calib.formats import Encoding
from calib.formats.format import INT8_WEIGHTS
from calib.graph import Model
from calib.graph.editing import constant, name_of
from calib.graph.rules import Layer, as_layer, varying_values
from calib.plan.fragile import fragile_tensors

if TYPE_CHECKING:
    from calib.calibration.result import Calibration

FORMAT, VERSION = "calib-scales", 1


def usable_ranges(calibration: Calibration, graph: ir.Graph) -> dict[str, Range]:
    """The ranges of the tensors that can be quantized: float32, always finite, and measured."""
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    infinite = {name for name, tensor in calibration.statistics.items() if tensor.has_infinity}
    withheld = infinite.union(unmeasured_tensors(graph, calibration.ranges))
    return {
        name: ends
        for name, ends in calibration.ranges.items()
        if name in values
        and name not in withheld
        and values[name].dtype in (None, ir.DataType.FLOAT)
    }


def unmeasured_tensors(graph: ir.Graph, ranges: Mapping[str, Range]) -> list[str]:
    """Tensors that were always zero but might not be on other data, so no scale is known."""
    zeros = [name for name, (low, high) in ranges.items() if low == high == 0]
    varying = {value.name for value in varying_values(graph)} if zeros else set()
    return [name for name in zeros if name in varying]


def float_only_tensors(
    graph: ir.Graph, ranges: Mapping[str, Range], excluded: Collection[str]
) -> tuple[str, ...]:
    """Tensors to leave without a scale, for backends that place quantization on their own."""
    fragile = fragile_tensors(graph, excluded)
    return tuple(dict.fromkeys([*fragile, *unmeasured_tensors(graph, ranges)]))


def describe_scales(calibration: Calibration, adjusted: Model, scheme: str) -> dict[str, Any]:
    """What docs/saving.md describes, in the types of JSON."""
    graph = adjusted.onnx.graph
    layers = [layer for layer in map(as_layer, graph) if layer and _can_be_rounded(layer)]
    return {
        "format": FORMAT,
        "format_version": VERSION,
        "written_by": calib.__version__,
        "model": adjusted.name,
        "fingerprint": calibration.fingerprint,
        "describes": "calibration.adjusted(model, rounded=True)",
        "rescaled": bool(calibration.adjustments.rescalings),
        "method": calibration.method,
        "refinements": list(calibration.refinements),
        "scheme": scheme,
        "excluded": list(calibration.excluded),
        "activations": {
            name: _activation(calibration.qparams(name, scheme), *ends)
            for name, ends in usable_ranges(calibration, graph).items()
        },
        "weights": {
            name_of(layer.node): _weights(layer)
            for layer in layers
            if layer.node.name not in calibration.excluded
        },
    }


def _can_be_rounded(layer: Layer) -> bool:
    return layer.weights.dtype == np.float32 and bool(np.isfinite(layer.weights).all())


def _activation(encoding: Encoding, low: float, high: float) -> dict[str, Any]:
    return {
        "scale": encoding.scale,
        "zero_point": encoding.zero_point,
        "dtype": encoding.dtype.name,
        "range": [float(low), float(high)],
    }


def _weights(layer: Layer) -> dict[str, Any]:
    tensor = layer.node.inputs[1]
    values = constant(tensor)  # In the file's layout, which `layer.weights` may not have.
    assert tensor is not None and values is not None
    return {
        "tensor": name_of(tensor),
        "input": name_of(layer.input),
        "axis": layer.channel_axis,
        "scales": Encoding.of_weights(INT8_WEIGHTS, values, layer.channel_axis).scale.tolist(),
        "zero_point": 0,
        "dtype": "int8",
    }
