"""Normalisations as plain arithmetic, with every output that ONNX gives them."""

from collections.abc import Sequence

import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import attribute, operand, rank
from calib.graph.editing import input_at


def is_unusual_layer_norm(node: ir.Node) -> bool:
    """Whether its statistics are read, or its gain or bias is not shaped like one row."""
    x, *factors = node.inputs
    if any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
        return True
    row = None if x is None or x.shape is None else x.shape[attribute(node, "axis", -1) :]
    return any(each is not None and tuple(each.shape or ()) != row for each in factors)


@rewrites("LayerNormalization")
def spell_out_layer_norm(node: ir.Node, build: Builder) -> list[ir.Value]:
    x, gain = node.inputs[:2]
    axes = range(attribute(node, "axis", -1) % rank(x), rank(x))
    mean, centred, variance = _moments(build, x, axes)
    inverse = build.Reciprocal(build.Sqrt(build.Add(variance, attribute(node, "epsilon", 1e-5))))
    y = build.Mul(build.Mul(centred, inverse), gain)
    if (bias := input_at(node, 2)) is not None:
        y = build.Add(y, bias)
    stash = attribute(node, "stash_type", int(ir.DataType.FLOAT))
    return [y, build.Cast(mean, to=stash), build.Cast(inverse, to=stash)]


@rewrites("BatchNormalization")
def spell_out_batch_norm(node: ir.Node, build: Builder) -> list[ir.Value]:
    """Decompose BatchNorm.

    In training mode it uses batch statistics and updates the running ones.
    """
    x, *parameters = node.inputs
    column = [-1, *[1] * (rank(x) - 2)]
    gain, bias, mean, variance = (build.Reshape(each, column) for each in parameters)
    centred, running = build.Sub(x, mean), []
    if attribute(node, "training_mode", 0):
        momentum = attribute(node, "momentum", 0.9)
        mean, centred, variance = _moments(build, x, [0, *range(2, rank(x))])
        running = [
            build.Add(build.Mul(old, momentum), build.Mul(build.Reshape(new, [-1]), 1 - momentum))
            for old, new in zip(parameters[2:], (mean, variance), strict=True)
        ]
    factor = build.Div(gain, build.Sqrt(build.Add(variance, attribute(node, "epsilon", 1e-5))))
    return [build.Add(build.Mul(centred, factor), bias), *running]


@rewrites("MeanVarianceNormalization")
def spell_out_standardising(node: ir.Node, build: Builder) -> ir.Value:
    _, centred, variance = _moments(build, node.inputs[0], attribute(node, "axes", [0, 2, 3]))
    return build.Div(centred, build.Add(build.Sqrt(variance), 1e-9))


@rewrites("LpNormalization")
def spell_out_unit_norm(node: ir.Node, build: Builder) -> ir.Value:
    """Decompose LpNormalization, so that a row of zeros stays zeros."""
    x, reduction = operand(node), f"ReduceL{attribute(node, 'p', 2)}"
    norm = build.reduce(reduction, x, [attribute(node, "axis", -1)])
    return build.Div(x, build.Where(build.Equal(norm, 0), 1, norm))


def _moments(
    build: Builder, x: ir.Value | None, axes: Sequence[int]
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The mean, the tensor less its mean, and the variance."""
    assert x is not None
    mean = build.reduce("ReduceMean", x, axes)
    centred = build.Sub(x, mean)
    return mean, centred, build.reduce("ReduceMean", build.Mul(centred, centred), axes)
