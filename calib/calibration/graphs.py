"""The graphs that a calibration makes of its model: rescaled, or quantized as a plan says."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING

import onnx_ir as ir

from calib.calibration.mixes import kept_float
from calib.errors import CalibWarning
from calib.formats.format import INT8_WEIGHTS
from calib.graph import Model
from calib.plan.lookups import restore_gains, share_float_tables
from calib.plan.plan import Plan
from calib.plan.qdq import write_qdq
from calib.refine.adjustments import Adjustments

if TYPE_CHECKING:
    from calib.calibration.result import Calibration


def quantized_graph(
    calibration: Calibration, model: Model, plan: Plan, watched: Collection[str] = ()
) -> ir.Model:
    """The Q/DQ model that the plan describes, with the `watched` tensors among its outputs."""
    _warn_if_refinement_is_lost(plan, calibration.adjustments)
    quantized = with_plain_clips(calibration, model)
    made = (value for node in quantized.graph for value in node.outputs)
    quantized.graph.outputs.extend(x for x in made if x.name in watched and not x.is_graph_output())
    formats = {name: layer.weights.format for name, layer in plan.layers.items() if layer.weights}
    restore_gains(quantized.graph, plan.tables)
    refined = calibration.adjustments.round(quantized.graph, formats)
    write_qdq(quantized, plan.decisions, plan.outline.placement.float_weights, refined)
    calibration.adjustments.raise_bounds(quantized.graph)
    calibration.adjustments.drop_idle_multipliers(quantized.graph)
    share_float_tables(quantized.graph, plan.tables)
    return quantized


def float_nodes(plan: Plan) -> set[str]:
    """The nodes that a runtime must not quantize on its own: float ones and `w8` layers."""
    return {
        *kept_float(plan),
        *(name for name, x in plan.layers.items() if x.weights and not x.input),
    }


def rescaled(calibration: Calibration, model: Model) -> ir.Model:
    """A copy of the float model, with the tensors that the calibration's ranges describe."""
    copy = with_plain_clips(calibration, model)
    calibration.adjustments.raise_bounds(copy.graph)
    return copy


def with_plain_clips(calibration: Calibration, model: Model) -> ir.Model:
    """A rescaled copy of the model, whose Clips still have their scalar bounds.

    Quantization makes most per-channel bounds unnecessary, so those are added after it.
    """
    copy = model.onnx.clone()
    calibration.adjustments.rescale(copy.graph)
    return copy


def _warn_if_refinement_is_lost(plan: Plan, adjustments: Adjustments) -> None:
    paired = {name for name, x in plan.layers.items() if x.weights and x.weights.format.paired}
    if adjustments.lacks_paired and not paired.isdisjoint(adjustments.rounded(INT8_WEIGHTS)):
        warnings.warn(
            "this calibration's refined weights and biases suit only a CPU with VNNI, and are left "
            "out; calibrate again, or give a target with VNNI",
            CalibWarning,
            stacklevel=5,
        )
