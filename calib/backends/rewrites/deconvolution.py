"""An INT8 ConvTranspose as a Conv, for runtimes that have an integer kernel only for that."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.convolution import explicit_deconvolution
from calib.backends.rewrites.phases import Phased, Slide, by_phase, for_each_phase, taps_by_phase
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.tables import stored_weights
from calib.backends.rewrites.values import array_of, attribute, known, operand
from calib.graph.deconvolution import regrouping_of
from calib.graph.editing import input_at, made_by, operator, sole_reader
from calib.graph.rules import clamp_bounds

_TO_THE_END = np.iinfo(np.int64).max


def _weights_of(node: ir.Node) -> ir.Node | None:
    """The DequantizeLinear of the weights, if it has a scale for each output channel."""
    regrouping = regrouping_of(node)
    stored = stored_weights(regrouping[0].inputs[0] if regrouping else node.inputs[1])
    is_whole = bool(regrouping) or attribute(node, "group", 1) == 1
    is_by_output = stored and known(stored, 1).ndim == 1 and attribute(stored, "axis", 1) == 1
    return stored if is_whole and is_by_output else None


def _is_integer(node: ir.Node) -> bool:
    bias = input_at(node, 2)
    has_known_bias = bias is None or array_of(bias) is not None or stored_weights(bias)
    return bool(
        made_by(node.inputs[0], "DequantizeLinear") and _weights_of(node) and has_known_bias
    )


def _has_implied_padding(node: ir.Node) -> bool:
    return "output_shape" in node.attributes or attribute(node, "auto_pad", "").startswith("SAME")


@rewrites("ConvTranspose")
def _deconvolve_by_phase(node: ir.Node, build: Builder) -> ir.Value:
    stored, groups = _weights_of(node), attribute(node, "group", 1)
    assert stored is not None
    levels = known(stored, 0).swapaxes(0, 1)
    window = _window(node, levels.shape[2:])
    axes, x, conv_groups = list(map(by_phase, window)), operand(node), groups
    if levels.shape[:2] == (groups, 1) and (source := made_by(x, "DequantizeLinear")):
        # With a copy of the input for each phase, a depthwise layer keeps its fast kernel.
        copies = [operand(source)] * math.prod(axis.phases for axis in axes)
        x = build.DequantizeLinear(build.Concat(*copies, axis=1), *source.inputs[1:])
        groups, conv_groups = 1, groups * len(copies)

    def spread(values: Sequence[ir.Value | None]) -> list[np.ndarray]:
        arrays = (array for array in map(array_of, values) if array is not None)
        return [for_each_phase(array, groups, window) for array in arrays]

    # Taps that a phase lacks must stand for zero.
    zero_point = known(stored, 2, np.zeros(1, levels.dtype))[0]
    taps = taps_by_phase(levels.astype(np.int16) - zero_point, groups, window) + zero_point
    weights = build.DequantizeLinear(taps.astype(levels.dtype), *spread(stored.inputs[1:]), axis=0)
    bias: Sequence[np.ndarray | ir.Value] = spread(node.inputs[2:])
    if stored_bias := stored_weights(input_at(node, 2)):
        bias = [build.DequantizeLinear(*spread(stored_bias.inputs), axis=0)]
    _, _, dilations, before, after = zip(*(axis.slide for axis in axes), strict=True)
    y = build.Conv(x, weights, *bias, dilations=dilations, pads=before + after, group=conv_groups)
    if (rounding := _rounding_after(node)) is None:
        return _interleaved(build, y, axes, groups, len(levels))
    # Rounding twice to the same levels changes nothing, and the first fuses into the Conv.
    integers = _interleaved(
        build, build.QuantizeLinear(y, *rounding.inputs[1:]), axes, groups, len(levels)
    )
    return build.DequantizeLinear(integers, *rounding.inputs[1:])


def _window(node: ir.Node, sizes: Sequence[int]) -> list[Slide]:
    strides, dilations = (attribute(node, x, [1] * len(sizes)) for x in ("strides", "dilations"))
    before, after = np.reshape(attribute(node, "pads", [0] * 2 * len(sizes)), (2, -1))
    after = after - attribute(node, "output_padding", 0)
    return list(map(Slide, sizes, strides, dilations, before.tolist(), after.tolist()))


def _rounding_after(node: ir.Node) -> ir.Node | None:
    """The QuantizeLinear that alone reads the node's result, perhaps after a Relu or Clip."""
    reader = sole_reader(node.outputs[0])
    if reader is not None and clamp_bounds(reader):
        reader = sole_reader(reader.outputs[0])
    return reader if reader is not None and operator(reader) == "QuantizeLinear" else None


def _interleaved(
    build: Builder, y: ir.Value, axes: Sequence[Phased], groups: int, channels: int
) -> ir.Value:
    """Move the phases from the channels to the pixels. Integer kernels have the channels last."""
    rank, phases = len(axes), [axis.phases for axis in axes]
    spatial = list(range(1, rank + 1))
    y = build.Transpose(y, perm=[0, *(axis + 1 for axis in spatial), 1])
    pixels = build.Mul(build.slice(build.Shape(y), 0, 0, -1), [1, *phases])
    split = build.Reshape(y, [0, *[0] * rank, groups, *phases, channels // groups])
    pairs = [each for axis in spatial for each in (axis, rank + 1 + axis)]
    woven = build.Transpose(split, perm=[0, *pairs, rank + 1, 2 * rank + 2])
    y = build.Reshape(woven, build.Concat(pixels, [channels], axis=0))
    if any(axis.skipped or axis.excess for axis in axes):
        ends = [-axis.excess or _TO_THE_END for axis in axes]
        y = build.Slice(y, [axis.skipped for axis in axes], ends, spatial)
    return build.Transpose(y, perm=[0, rank + 1, *spatial])


RULES = (
    explicit_deconvolution.when(_is_integer).when(_has_implied_padding),
    _deconvolve_by_phase.when(_is_integer),
)
