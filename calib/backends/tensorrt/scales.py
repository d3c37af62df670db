"""From a calibration to a TensorRT cache, and back."""

import math
from typing import NamedTuple

import onnx_ir as ir

from calib.backends.tensorrt.cache import ALGORITHMS, format_cache, read_cache
from calib.backends.tensorrt.library import installed_version
from calib.backends.tensorrt.pairing import check_pair
from calib.calibration import Calibration
from calib.calibrators import Range
from calib.errors import CalibrationError, OptionError
from calib.files import PathLike, atomic_write
from calib.graph import ModelSource, load_model
from calib.graph.editing import name_of, operator
from calib.graph.rules import Role, clamp_bounds, role
from calib.plan.fragile import fragile_tensors
from calib.signature import ShapeRange, TensorSpec


class ImportedCache(NamedTuple):
    calibration: Calibration
    missing: list[str]  # The model's float tensors for which the cache has no usable scale.


def cache_scales(calibration: Calibration) -> dict[str, float]:
    """The symmetric scale of every tensor that may be rounded. TensorRT keeps the rest float."""
    infinite = (name for name, tensor in calibration.statistics.items() if tensor.has_infinity)
    withheld = {*calibration.float_only, *infinite}
    return {
        name: calibration.qparams(name, "symmetric").scale
        for name in calibration.ranges
        if name not in withheld
    }


def write_cache(
    calibration: Calibration,
    path: PathLike,
    *,
    model: ModelSource | None = None,
    version: str | None = None,
    algorithm: str = ALGORITHMS[0],
) -> None:
    """Write the calibration's scales for `trtexec --calib`, or for any INT8 calibrator.

    Args:
        calibration: The source of the scales.
        path: The file to write.
        model: The model that TensorRT will parse. A calibration that rescaled tensors needs it,
            and it must then be what `calibration.adjusted` gives.
        version: The TensorRT that will read it, such as "10.3.0"; by default the installed one.
            TensorRT ignores a cache from another version.
        algorithm: What the header claims; it must be the reading calibrator's.
    """
    check_pair(calibration, model)
    version = version or installed_version()
    if version is None:
        raise OptionError(
            "a cache names the TensorRT that will read it, and none with calibrators is "
            "installed here; give its version, such as 10.3.0"
        )
    content = format_cache(cache_scales(calibration), version, algorithm)
    with atomic_write(path) as scratch:
        scratch.write_bytes(content)


def import_cache(model: ModelSource, path: PathLike) -> ImportedCache:
    """Make a `Calibration` of a cache and the ONNX model that it was made for."""
    loaded, cache = load_model(model), read_cache(path)
    graph = loaded.onnx.graph
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    ranges: dict[str, Range] = {}
    missing = []
    never_negative: set[ir.Value | None] = set()
    for value in values:
        if value.dtype is not None and not value.dtype.is_floating_point():
            continue
        if _is_never_negative(value, never_negative):
            never_negative.add(value)
        largest = 127 * cache.scales.get(name_of(value), 0)
        if 0 < largest < math.inf:
            ranges[name_of(value)] = (0.0 if value in never_negative else -largest, largest)
        elif value.name:
            missing.append(value.name)
    if not ranges:
        raise CalibrationError(
            f"{path} was not made for {loaded.name}: it has none of the model's tensors "
            f"(it has {list(cache.scales)[:3]}, the model {missing[:3]})"
        )
    calibration = Calibration(
        method=f"TensorRT's {cache.algorithm}",
        samples=0,
        ranges=ranges,
        statistics={},
        excluded=(),
        float_only=fragile_tensors(graph, ()),
        fingerprint=loaded.fingerprint,
        inputs=loaded.inputs,
        shapes={spec.name: _smallest_shape(spec) for spec in loaded.inputs},
    )
    return ImportedCache(calibration, missing)


def _is_never_negative(value: ir.Value, known: set[ir.Value | None]) -> bool:
    """A cache holds only magnitudes. Knowing the sign gives asymmetric backends a bit more."""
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
