"""From a model and its calibration to the program that one backend builds."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from calib.backends.check.values import probe_values
from calib.calibration import Calibration
from calib.calibration.graphs import float_nodes, quantized_graph
from calib.calibration.mixes import gave_up, kept_float
from calib.calibration.native import NativeModel
from calib.calibration.planning import plan_for, require_integer_layers
from calib.errors import CalibWarning, OptionError, nearest
from calib.files import data_file
from calib.graph import Model
from calib.graph.storage import write_onnx
from calib.interface.base import Backend, Program
from calib.plan.plan import Plan
from calib.signature import ShapeRange, TensorSpec


@dataclass(frozen=True)
class Export:
    """A program, and what was done to the model to get it."""

    program: Program
    scheme: str | None = None
    float_ops: Mapping[str, str] = field(default_factory=dict)
    integer_share: float | None = None  # Its share of the multiply-adds with weights.
    plan: Plan | None = None

    @property
    def size_bytes(self) -> int:
        graph = self.program.graph
        files = (graph, data_file(graph))
        return sum(file.stat().st_size for file in files if file.exists())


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
    plan: Plan | None = None,
) -> Export:
    """Write the backend's graph for one precision into a folder of its own."""
    path, target = folder / f"{precision}.onnx", backend.own_target(target)
    program = Program(path, precision, model.inputs, _shapes(calibration, shapes or {}), target)
    if isinstance(model, NativeModel):
        if plan is not None:
            raise OptionError(f"{model.name} has no ONNX graph, and so takes no plan")
        return _export_native(backend, model, calibration, program, scheme)
    program = replace(program, probe=probe_values(model.onnx.graph, calibration))
    if precision != "int8":
        respelled = model.onnx.clone()
        backend.respell(respelled, ())
        write_onnx(respelled, path)
        return backend.finish_export(Export(program), model, calibration)

    given, plan = plan, plan_for(calibration, model, backend, scheme, target, plan)
    if given is None and kept_float(plan) == calibration.exclusions:
        require_integer_layers(plan, model)
    elif given is None and gave_up(plan):
        message = f"every layer of {model.name} stays float on {backend.name}; its plan says why"
        warnings.warn(message, CalibWarning, stacklevel=3)
    program = replace(program, target=plan.target)
    calibration = calibration.following(plan, model)
    quantized = quantized_graph(calibration, model, plan)
    backend.respell(quantized, float_nodes(plan))
    write_onnx(quantized, path)
    exported = Export(program, plan.scheme, plan.float_ops, plan.integer_share, plan)
    return backend.finish_export(exported, model, calibration)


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
