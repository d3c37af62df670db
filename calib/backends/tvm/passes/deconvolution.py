"""A transposed convolution as a call of a plain one's kernel. `rewrites/phases.py` says how."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from calib.backends.rewrites.phases import Slide, by_phase, for_each_phase, taps_by_phase
from calib.backends.tvm.expressions import permutation, reshape, shape_expr, shape_of
from calib.backends.tvm.kernels import Layer
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.operands import Operands, choose_operands
from calib.backends.tvm.passes.tensors import Order
from calib.backends.tvm.passes.volumes import RunKernel, convolve
from calib.graph.deconvolution import by_output


def transposed_operands(flow: Dataflow, call: relax.Call, order: Order) -> Operands:
    """Its operands, with all groups' outputs along the weights' first axis.

    `order` puts the weights' axis of outputs first, and then that of inputs.
    """
    (x, weights), groups = call.args, int(call.attrs.groups)
    stored = _before_regrouping(flow, weights, groups) if order[:2] == (1, 0) else None
    if stored is not None:
        return choose_operands(flow, x, stored, order)
    operands = choose_operands(flow, x, weights, order)
    scales = operands.weight_scales
    return operands._replace(
        weights=by_output(operands.weights.swapaxes(0, 1), groups).swapaxes(0, 1),
        weight_scales=None if scales is None else np.tile(scales, groups),
    )


def _before_regrouping(flow: Dataflow, weights: relax.Expr, groups: int) -> relax.Expr | None:
    """The weights as `by_output` has them, if the module makes the layer's out of those."""
    merging = flow.call(weights, "reshape")
    swapping = None if merging is None else flow.call(merging.args[0], "permute_dims")
    splitting = None if swapping is None else flow.call(swapping.args[0], "reshape")
    if swapping is None or splitting is None or permutation(swapping) != (1, 0, 2):
        return None
    inputs, outputs, *window = shape_of(weights)
    is_whole = shape_of(splitting.args[0]) == (inputs // groups, groups * outputs, *window)
    return splitting.args[0] if is_whole and shape_of(splitting)[1] == groups else None


def deconvolve(
    builder: relax.BlockBuilder,
    x: relax.Expr,
    layer: Layer,
    window: Sequence[Slide],
    run: RunKernel,
) -> relax.Expr:
    """Like `convolve`, for a transposed convolution."""
    channels, inputs = layer.weights.shape[:2]
    phases, groups = math.prod(slide.stride for slide in window), layer.groups
    weights = layer.weights.reshape(channels, inputs, *(slide.size for slide in window))
    if inputs == 1 and groups > 1 and channels * phases > groups:
        # Groups of one input are slow unless they have one output too, so each gets a copy.
        copies = builder.emit_te(_repeat, x, phases, channels // groups)
        x = reshape(builder, copies, (*shape_of(x)[:-1], phases * channels))
        layer, groups = replace(layer, groups=phases * channels), 1

    def spread(numbers: Any) -> Any:
        return for_each_phase(numbers, groups, window) if np.ndim(numbers) else numbers

    layer = replace(
        layer,
        weights=taps_by_phase(weights, groups, window),
        bias=spread(layer.bias),
        weight_scales=spread(layer.weight_scales),
        gains=spread(layer.gains),
        clamp=(spread(layer.clamp[0]), spread(layer.clamp[1])),
    )
    axes = list(map(by_phase, window))
    y = convolve(builder, x, layer, [axis.slide for axis in axes], run)
    batch, *places, _ = shape_of(y)
    extents = [n * a.phases - a.skipped - a.excess for n, a in zip(places, axes, strict=True)]
    if phases == 1 and extents == places:
        return y

    def interleave(source: te.Tensor, shape: list[tirx.Expr]) -> te.Tensor:
        def element(*index: tirx.Var) -> tirx.Expr:
            (sample, *pixel), (*group, channel) = index[: len(axes) + 1], index[len(axes) + 1 :]
            phase, place = sum(group), []
            for at, axis in zip(pixel, axes, strict=True):
                place.append((at + axis.skipped) // axis.phases)
                phase = phase * axis.phases + (at + axis.skipped) % axis.phases
            return source(sample, *place, phase * (channels // groups) + channel)

        return te.compute(shape, element, name="interleave")

    # With an axis for the groups, the innermost loop is a plain copy.
    grouped = (groups, channels // groups) if groups > 1 else (channels,)
    y = builder.emit_te(interleave, y, shape_expr((batch, *extents, *grouped)))
    return reshape(builder, y, (batch, *extents, channels))


def _repeat(x: te.Tensor, phases: int, multiplier: int) -> te.Tensor:
    """For each phase, each channel `multiplier` times."""
    *pixels, channels = x.shape
    shape = (*pixels, phases, channels * multiplier)
    return te.compute(shape, lambda *at: x(*at[:-2], at[-1] // multiplier), name="repeat")
