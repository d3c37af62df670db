"""From a calibration to the plan for one backend."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from calib.calibration.graphs import with_plain_clips
from calib.calibration.mixes import with_chosen_formats
from calib.calibration.scales import usable_ranges
from calib.errors import BackendError, CalibError, ModelError, OptionError
from calib.formats.format import FLOAT, INT8_WEIGHTS, PAIRED_WEIGHTS, SCHEMES
from calib.graph import Model
from calib.graph.editing import name_of
from calib.graph.recurrent import RECURRENT
from calib.interface import lookup
from calib.interface.base import Backend
from calib.plan.decisions import Choice
from calib.plan.outline import outline_of
from calib.plan.placement import Kernel, Placement
from calib.plan.plan import Plan
from calib.plan.share import multiply_adds
from calib.refine.adjustments import Adjustments

if TYPE_CHECKING:
    from calib.calibration.result import Calibration


def plan_for(
    calibration: Calibration,
    model: Model,
    backend: Backend,
    scheme: str | None,
    target: str | None,
    given: Plan | None = None,
) -> Plan:
    """The calibration's plan for a backend, or `given` after checking that it fits."""
    if given is not None:
        _check_plan(given, calibration, backend, scheme, target)
        return given
    scheme, target = scheme or backend.schemes[0], backend.own_target(target)
    if scheme not in backend.schemes:
        raise OptionError(
            f"{backend.name} cannot run the scheme {scheme!r}; "
            f"choose from {', '.join(backend.schemes)}"
        )
    placement = _fitted(placement_of(backend, target), calibration.adjustments)
    plan = plan_on(calibration, model, placement)
    exclusions = {name: Choice(FLOAT.name, x, True) for name, x in calibration.exclusions.items()}
    # A version 1 file was calibrated with recurrent layers in float.
    if not calibration.node_outputs:
        steps, old = plan.outline.steps, Choice(FLOAT.name, "calibrate again to quantize it", True)
        exclusions |= {x: old for x in plan.outline.layers if steps[x].operator in RECURRENT}
    plan = replace(plan, backend=backend.name, scheme=scheme, target=target, choices=exclusions)
    return with_chosen_formats(plan, calibration.goal, calibration.findings)


def plan_on(calibration: Calibration, model: Model, placement: Placement) -> Plan:
    """The default plan for a placement, before any format is chosen."""
    graph = with_plain_clips(calibration, model).graph
    sizes, ranges = _sizes(calibration, graph), usable_ranges(calibration, graph)
    return Plan(
        backend="",
        scheme=SCHEMES[0],
        target=None,
        calibration_id=_identity(calibration),
        outline=outline_of(
            graph, ranges, calibration.extremes, placement, calibration.goal is not None
        ),
        choices={},
        work=multiply_adds(graph, sizes),
        sizes=sizes,
    )


def choose_backend(backend: str | Backend | None, plan: Plan | None, target: str | None) -> Backend:
    """The backend that a caller's options mean."""
    if not isinstance(plan, Plan | None):
        raise OptionError(f"plan is what calibration.plan gives, not {type(plan).__name__}")
    default = plan.backend if plan else "onnxruntime"
    chosen = lookup.backend(default if backend is None else backend)
    lookup.check_target([chosen], target)
    return chosen


def require_integer_layers(plan: Plan, model: Model) -> None:
    layers = list(plan.layers.values())
    if not plan.is_float:
        return
    reasons = "; ".join(f"{layer.name!r}: {layer.reason}" for layer in layers[:3])
    cause = f"every layer stays float ({reasons})"
    cause = cause if layers else "no Conv, Gemm, MatMul, LSTM or GRU has constant weights"
    raise ModelError(f"{model.name} has nothing to quantize: {cause}")


def _check_plan(
    plan: Plan, calibration: Calibration, backend: Backend, scheme: str | None, target: str | None
) -> None:
    """Refuse a plan that was made for another calibration, backend, scheme or target."""
    asked = {"backend": backend.name, "scheme": scheme, "target": backend.own_target(target)}
    for setting, value in asked.items():
        if value not in (None, planned := getattr(plan, setting)):
            raise OptionError(f"the plan is for the {setting} {planned!r}, not {value!r}")
    if plan.calibration_id != _identity(calibration):
        raise OptionError("the plan was made from another calibration; plan again with this one")
    placement = _fitted(placement_of(backend, plan.target), calibration.adjustments)
    if _kernels(placement) != _kernels(plan.outline.placement):
        raise OptionError(
            f"the plan is for {backend.name} with other options; give the backend that it was "
            "made for"
        )


def _kernels(placement: Placement) -> list[Kernel]:
    """The rows without their `where` functions, which may be new objects on every call."""
    return [replace(row, where=None) for row in placement.rows]


def placement_of(backend: Backend, target: str | None) -> Placement:
    """The backend's placement.

    A plugin's exception becomes a `BackendError`, so that it fails only its own rows of a
    comparison.
    """
    try:
        placement = backend.placement(target)
    except CalibError:
        raise
    except Exception as error:
        raise BackendError(f"{backend.name} gave no placement: {error!r}") from error
    if not isinstance(placement, Placement):
        raise BackendError(f"{backend.name} gave {placement!r} as its placement")
    return placement


def _sizes(calibration: Calibration, graph: ir.Graph) -> dict[str, float]:
    """The number of values in each tensor, for one sample."""
    samples = max(calibration.samples, 1)
    sizes = {name: tensor.size / samples for name, tensor in calibration.statistics.items()}
    for node in graph:  # The nodes that refinement added have no statistics of their own.
        source = node.inputs[0] if node.op_type in ("Add", "Mul") else None
        if source is not None and source.name in sizes:
            sizes.setdefault(name_of(node.outputs[0]), sizes[name_of(source)])
    return sizes


def _identity(calibration: Calibration) -> str:
    ranges = sorted((name, *map(float, ends)) for name, ends in calibration.ranges.items())
    return hashlib.sha256(f"{calibration.stamp}{ranges}".encode()).hexdigest()


def _fitted(placement: Placement, adjustments: Adjustments) -> Placement:
    """The placement to use with these adjustments.

    A version 1 file holds only full-range refined weights, not pair-limited ones. They are stored
    as uint8, which cannot overflow on a CPU without VNNI.
    """
    unsigned = INT8_WEIGHTS.unsigned()
    if not adjustments.lacks_paired or all(x.weights != unsigned for x in placement.rows):
        return placement
    rows = (
        replace(x, weights=unsigned)
        if x.weights == PAIRED_WEIGHTS and x.operator not in RECURRENT
        else x
        for x in placement.kernels
    )
    return replace(placement, kernels=tuple(rows))
