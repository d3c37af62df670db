"""From a TensorRT cache to a calibration."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from calib.backends.tensorrt.cache import read_cache
from calib.calibration import Calibration
from calib.calibration.fit import node_outputs
from calib.calibrators import Range
from calib.errors import CalibrationError
from calib.files import PathLike
from calib.graph import Model, ModelSource, load_model
from calib.graph.editing import name_of, operator
from calib.graph.operators import Role, role
from calib.graph.rules import as_layer, clamp_bounds
from calib.plan.fragile import fragile_tensors
from calib.signature import ShapeRange, TensorSpec

# The names that TensorRT makes up for constants, for the steps within a node and for fusions.
_MADE_UP = re.compile(r"\(Unnamed Layer|ONNXTRT_|PWN\(| \+ |_output$")
_LEAST_OF_CACHE, _LEAST_OF_MODEL = 0.6, 0.5  # The shares that must match.


class ImportedCache(NamedTuple):
    calibration: Calibration
    missing: list[str]  # The model's float tensors for which the cache has no usable scale.


def import_cache(model: ModelSource, path: PathLike) -> ImportedCache:
    """Make a `Calibration` of a cache and the ONNX model that it was made for."""
    loaded, cache = load_model(model), read_cache(path)
    graph = loaded.onnx.graph
    if mismatch := _mismatch(loaded, cache.scales):
        raise CalibrationError(f"{path} was not made for {loaded.name}: {mismatch}")
    ranges: dict[str, Range] = {}
    missing = []
    never_negative: set[ir.Value | None] = set()
    for value in _activations(graph):
        if _is_never_negative(value, never_negative):
            never_negative.add(value)
        largest = 127 * cache.scales.get(name_of(value), 0)
        if 0 < largest < math.inf:
            ranges[name_of(value)] = (0.0 if value in never_negative else -largest, largest)
        else:
            missing.append(name_of(value))
    if not ranges:
        raise CalibrationError(f"{path} has no usable scale for any tensor of {loaded.name}")
    calibration = Calibration(
        method=f"TensorRT's {cache.algorithm}",
        samples=0,
        ranges=ranges,
        statistics={},
        excluded=(),
        float_only=fragile_tensors(graph, ()),
        fingerprint=loaded.fingerprint,
        node_outputs=node_outputs(loaded),
        exported_inputs=loaded.exported_inputs,
        inputs=loaded.inputs,
        shapes={spec.name: _smallest_shape(spec) for spec in loaded.inputs},
    )
    return ImportedCache(calibration, missing)


def _mismatch(model: Model, entries: Collection[str]) -> str | None:
    """Why the cache is another model's, if so. Input and output names are too common to count."""
    graph = model.onnx.graph
    ends = {value.name for value in (*graph.inputs, *graph.outputs)}
    tensors = [name_of(value) for value in _activations(graph)]
    known = {*tensors, *ir.convenience.create_value_mapping(model.source.graph)}
    named = [name for name in entries if name in known or not _MADE_UP.search(name)]
    layer_inputs = [name_of(layer.input) for layer in map(as_layer, graph) if layer]

    def share(names: Collection[str], among: Collection[str], *, of_none: float) -> float:
        inner = set(names) - ends
        return sum(name in among for name in inner) / len(inner) if inner else of_none

    # A cache that was made from Q/DQ nodes, or after fusion, has little but the layers' inputs.
    of_model = max(share(tensors, entries, of_none=1), share(layer_inputs, entries, of_none=0))
    of_cache = share(named, known, of_none=1)
    matched = [name for name in tensors if name in entries]
    if not matched:
        return f"it has none of the model's tensors (0%), but {list(entries)[:3]}"
    if of_model >= _LEAST_OF_MODEL and of_cache >= _LEAST_OF_CACHE:
        return None
    foreign = [name for name in named if name not in known]
    return (
        f"it has {len(matched)} of the model's {len(tensors)} tensors "
        f"({len(matched) / len(tensors):.0%}), such as {matched[:3]}"
        + (f", and {len(foreign)} that the model lacks, such as {foreign[:3]}" if foreign else "")
    )


def _activations(graph: ir.Graph) -> list[ir.Value]:
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    return [v for v in values if v.name and (v.dtype is None or v.dtype.is_floating_point())]


def _is_never_negative(value: ir.Value, known: set[ir.Value | None]) -> bool:
    """Whether the tensor is known to be non-negative, which gains asymmetric schemes a bit."""
    node = value.producer()
    if node is None:
        return False
    if bounds := clamp_bounds(node):
        return bounds[0] >= 0
    keeps_sign = role(node) in (Role.MOVE, Role.SELECT) or operator(node).endswith("AveragePool")
    return keeps_sign and node.inputs[0] in known


def _smallest_shape(spec: TensorSpec) -> ShapeRange:
    shape = tuple(size if isinstance(size, int) else 1 for size in spec.shape or ())
    return ShapeRange(shape, shape, shape)
