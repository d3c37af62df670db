"""What lies beside the Q/DQ graph where a calibrator is used: a float graph, and scales or data."""

from dataclasses import replace
from typing import Any

from calib.backends.export import Export, export
from calib.backends.tensorrt.cache import format_cache
from calib.backends.tensorrt.feed import EvenBatches, SavedBatches
from calib.backends.tensorrt.misreads import respell
from calib.backends.tensorrt.pairing import model_for_scales
from calib.backends.tensorrt.scales import cache_scales
from calib.calibration import Calibration
from calib.data import record
from calib.errors import OptionError
from calib.formats.format import FLOAT
from calib.graph import Model
from calib.graph.editing import name_of
from calib.graph.rules import as_layer
from calib.graph.storage import write_onnx
from calib.interface.base import Backend

FLOAT_GRAPH, CACHE, BATCHES = "float.onnx", "scales.cache", "batches"
_ANY_VERSION = "10.0"  # A placeholder: serving or saving the cache writes the real version.


def add_scales(
    exported: Export, model: Model, calibration: Calibration, explicit: Backend
) -> Export:
    """Write the float graph and the cache beside an export.

    If the cache leaves more layers float than the export did, `explicit` exports the Q/DQ again.
    """
    program, graph = exported.program, calibration.adjusted(model).onnx.graph
    scales = cache_scales(calibration, graph)
    unscaled = {
        name_of(layer.node): f"its input {layer.input.name!r} is kept out of the cache"
        for layer in map(as_layer, graph)
        if layer and layer.input.name not in scales and layer.node.name not in exported.float_ops
    }
    if unscaled:  # Such as the layers that share their input with an excluded one.
        reasons = calibration.exclusions | unscaled
        wider = replace(calibration, excluded=tuple(reasons), exclusion_reasons=reasons)
        folder = program.graph.parent
        exported = export(explicit, model, wider, folder, precision="int8", shapes=program.shapes)
    # Layers that stay float keep their exact weights.
    unrounded = tuple(name_of(node) for node in model.onnx.graph if node.name in exported.float_ops)
    adjusted = model_for_scales(replace(calibration, excluded=unrounded), model)
    write_onnx(adjusted, program.graph.with_name(FLOAT_GRAPH))
    program.graph.with_name(CACHE).write_bytes(format_cache(scales, _ANY_VERSION))
    return replace(exported, program=program)


def add_data(
    exported: Export, model: Model, calibration: Calibration, route: str, data: Any
) -> Export:
    if data is None:
        raise OptionError(f"the route {route!r} needs data for TensorRT to calibrate on")
    # Layers that "auto" kept float were chosen for calib's scales, which these routes do not use.
    choices = exported.plan.choices.values() if exported.plan else ()
    if any(each.asked and each.format == FLOAT.name for each in choices):
        raise OptionError(
            f"the route {route!r} cannot keep the excluded nodes in float, since TensorRT finds a "
            'scale for every tensor; use the route "explicit" or "calibrator"'
        )
    program, original = exported.program, model.onnx.clone()
    respell(original)
    write_onnx(original, program.graph.with_name(FLOAT_GRAPH))
    with record(data, model.inputs) as recording:
        SavedBatches(program.graph.with_name(BATCHES)).write(EvenBatches(recording, model.inputs))
    return Export(program, exported.scheme)  # Our placement says nothing of TensorRT's own.
