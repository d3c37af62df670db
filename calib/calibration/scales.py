"""A calibration's scales and zero-points, for a backend's graph or as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

import calib
from calib.calibrators import Range
from calib.graph import Model
from calib.graph.editing import name_of
from calib.graph.rules import Layer, as_layer, varying_values
from calib.plan.schemes import QParams, weight_scales

if TYPE_CHECKING:
    from calib.calibration.result import Calibration

FORMAT, VERSION = "calib-scales", 1


def activation_grids(calibration: Calibration, graph: ir.Graph, scheme: str) -> dict[str, QParams]:
    """The grids of the float32 tensors that have a range and were always finite."""
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    infinite = {name for name, tensor in calibration.statistics.items() if tensor.has_infinity}
    withheld = infinite.union(unmeasured_tensors(graph, calibration.ranges))
    return {
        name: calibration.qparams(name, scheme)
        for name in calibration.ranges
        if name in values
        and name not in withheld
        and values[name].dtype in (None, ir.DataType.FLOAT)
    }


def unmeasured_tensors(graph: ir.Graph, ranges: Mapping[str, Range]) -> list[str]:
    """Tensors that the data left at zero, and other data might not. Any scale would be a guess."""
    zeros = [name for name, (low, high) in ranges.items() if low == high == 0]
    varying = {value.name for value in varying_values(graph)} if zeros else set()
    return [name for name in zeros if name in varying]


def describe_scales(calibration: Calibration, adjusted: Model, scheme: str) -> dict[str, Any]:
    """What docs/formats.md describes, in the types of JSON."""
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
            name: _activation(grid, *calibration.ranges[name])
            for name, grid in activation_grids(calibration, graph, scheme).items()
        },
        "weights": {
            name_of(layer.node): _weights(layer)
            for layer in layers
            if layer.node.name not in calibration.excluded
        },
    }


def _can_be_rounded(layer: Layer) -> bool:
    return layer.weights.dtype == np.float32 and bool(np.isfinite(layer.weights).all())


def _activation(grid: QParams, low: float, high: float) -> dict[str, Any]:
    return {
        "scale": grid.scale,
        "zero_point": grid.zero_point,
        "dtype": grid.dtype.name,
        "range": [float(low), float(high)],
    }


def _weights(layer: Layer) -> dict[str, Any]:
    tensor = layer.node.inputs[1]
    assert tensor is not None
    return {
        "tensor": name_of(tensor),
        "input": name_of(layer.input),
        "axis": layer.channel_axis,
        "scales": weight_scales(layer.weights, layer.channel_axis).tolist(),
        "zero_point": 0,
        "dtype": "int8",
    }
