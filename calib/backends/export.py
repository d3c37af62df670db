"""From a model and its calibration to the program that one backend builds."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.backends.check.values import probe_values
from calib.calibration import Calibration
from calib.calibration.native import NativeModel
from calib.calibration.scales import activation_grids
from calib.errors import BackendError, CalibError, CalibWarning, ModelError, OptionError, nearest
from calib.files import data_file
from calib.graph import Model
from calib.graph.editing import name_of
from calib.graph.rules import as_layer
from calib.graph.storage import write_onnx
from calib.interface.base import Backend, Program
from calib.plan.pairs import limits_pairs
from calib.plan.placement import Placement
from calib.plan.qdq import write_qdq
from calib.plan.share import integer_share
from calib.plan.sites import Sites, find_sites
from calib.refine.adjustments import Adjustments
from calib.signature import ShapeRange, TensorSpec


@dataclass(frozen=True)
class Export:
    """A program, and what was done to the model to get it."""

    program: Program
    scheme: str | None = None
    float_ops: Mapping[str, str] = field(default_factory=dict)
    integer_share: float | None = None  # Of the multiply-adds with weights.

    @property
    def size_bytes(self) -> int:
        graph = self.program.graph
        files = (graph, data_file(graph))
        return sum(file.stat().st_size for file in files if file.exists())


@dataclass(frozen=True)
class Placed:
    """A rescaled copy of the float model, and where one backend's Q/DQ pairs go in it."""

    model: ir.Model
    scheme: str
    placement: Placement
    sites: Sites


def export(
    backend: Backend,
    model: Model | NativeModel,
    calibration: Calibration,
    folder: Path,
    *,
    precision: str,
    scheme: str | None = None,
    target: str | None = None,
    shapes: Mapping[str, Any] | None = None,
) -> Export:
    """Write the backend's graph for one precision into a folder of its own."""
    path, target = folder / f"{precision}.onnx", backend.own_target(target)
    program = Program(path, precision, model.inputs, _shapes(calibration, shapes or {}), target)
    if isinstance(model, NativeModel):
        return _export_native(backend, model, calibration, program, scheme)
    program = replace(program, probe=probe_values(model.onnx.graph, calibration))
    if precision != "int8":
        respelled = model.onnx.clone()
        backend.respell(respelled, ())
        write_onnx(respelled, path)
        return backend.finish_export(Export(program), model, calibration)

    placed = place(backend, model, calibration, scheme, target)
    quantized, sites = placed.model, placed.sites
    share = integer_share(quantized.graph, sites.layers, calibration.statistics)
    _warn_if_refinement_is_lost(placed, calibration.adjustments)
    sites.layers = calibration.adjustments.round(quantized.graph, sites.layers, placed.placement)
    write_qdq(quantized, sites, placed.placement)
    backend.respell(quantized, calibration.excluded)
    write_onnx(quantized, path)
    exported = Export(program, placed.scheme, sites.float_ops, share)
    return backend.finish_export(exported, model, calibration)


def place(
    backend: Backend, model: Model, calibration: Calibration, scheme: str | None, target: str | None
) -> Placed:
    """Find what the backend would run in INT8. Nothing is rounded yet."""
    scheme = scheme or backend.schemes[0]
    if scheme not in backend.schemes:
        raise OptionError(
            f"{backend.name} cannot run the scheme {scheme!r}; "
            f"choose from {', '.join(backend.schemes)}"
        )
    rescaled, placement = model.onnx.clone(), _placement(backend, target)
    placement = _fitted(placement, calibration.adjustments)
    calibration.adjustments.rescale(rescaled.graph)
    qparams = activation_grids(calibration, rescaled.graph, scheme)
    sites = find_sites(rescaled.graph, qparams, placement, calibration.exclusions)
    if not sites.layers:
        raise ModelError(_nothing_to_quantize(model, sites))
    return Placed(rescaled, scheme, placement, sites)


def _export_native(
    backend: Backend,
    model: NativeModel,
    calibration: Calibration,
    program: Program,
    scheme: str | None,
) -> Export:
    model.require(backend.name)
    program = replace(program, graph=program.graph.with_suffix(model.suffix))
    if program.precision != "int8":
        model.write_float(program.graph)
        return Export(program)
    if scheme not in (None, "symmetric"):
        raise OptionError(f"{model.name} cannot take the scheme {scheme!r}, only 'symmetric'")
    float_ops = model.write_int8(program.graph, calibration.ranges, program.target)
    return Export(program, "symmetric", float_ops)


def _placement(backend: Backend, target: str | None) -> Placement:
    """This runs in the parent, where a plugin's fault must still cost only its own rows."""
    try:
        placement = backend.placement(backend.own_target(target))
    except CalibError:
        raise
    except Exception as error:
        raise BackendError(f"{backend.name} gave no placement: {error!r}") from error
    if not isinstance(placement, Placement):
        raise BackendError(f"{backend.name} gave {placement!r} as its placement")
    return placement


def _fitted(placement: Placement, adjustments: Adjustments) -> Placement:
    """A version 1 file was refined for whole weights alone, which only uint8 keeps on any CPU."""
    if not placement.paired_weights or adjustments.paired_roundings or not adjustments.roundings:
        return placement
    return replace(placement, paired_weights=not placement.unsigned_weights)


def _warn_if_refinement_is_lost(placed: Placed, adjustments: Adjustments) -> None:
    limited = (x for x in placed.sites.layers if limits_pairs(x, placed.placement))
    whole_only = adjustments.roundings.keys() - adjustments.paired_roundings.keys()
    if any(layer.node.name in whole_only for layer in limited):
        warnings.warn(
            "this calibration's refined weights and biases suit only a CPU with VNNI, and are left "
            "out; calibrate again, or give a target with VNNI",
            CalibWarning,
            stacklevel=4,
        )


def _nothing_to_quantize(model: Model, sites: Sites) -> str:
    layers = [name_of(node) for node in model.onnx.graph if as_layer(node)]
    if not layers:
        return f"{model.name} has nothing to quantize: no Conv, Gemm or MatMul has constant weights"
    reasons = "; ".join(f"{name!r}: {sites.float_ops[name]}" for name in layers[:3])
    return f"{model.name} has nothing to quantize: every layer stays float ({reasons})"


def _shapes(calibration: Calibration, wanted: Mapping[str, Any]) -> dict[str, ShapeRange]:
    specs = {spec.name: spec for spec in calibration.inputs}
    for name in wanted:
        if name not in specs:
            raise OptionError(f"shapes: no input {name!r}; the nearest are {nearest(name, specs)}")
    return {
        name: _shape_range(wanted[name], spec) if name in wanted else calibration.shapes[name]
        for name, spec in specs.items()
    }


def _shape_range(given: Any, spec: TensorSpec) -> ShapeRange:
    try:
        three = [given] * 3 if all(isinstance(size, Integral) for size in given) else given
        shapes = ShapeRange(*(tuple(map(int, shape)) for shape in three))
        rising = all(0 < low <= usual <= high for low, usual, high in zip(*shapes, strict=True))
    except (TypeError, ValueError):
        rising = False
    if not rising:
        raise OptionError(
            f"shapes: {given!r} for {spec.name!r} is neither a shape nor a rising (min, opt, max)"
        )
    for shape in shapes:
        if not spec.admits(shape):
            raise OptionError(f"shapes: {list(shape)} does not fit input {spec.name!r}, {spec}")
    return shapes
