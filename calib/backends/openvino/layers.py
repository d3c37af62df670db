"""Rewrites that get each layer the kernel that its format was chosen for."""

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites import Builder, apply_rules, known, rewrites
from calib.backends.rewrites.tables import layer_weights, restore_gathered_rows
from calib.backends.rewrites.values import array_of, length, operand, rank
from calib.graph.editing import QDQ, made_by
from calib.plan.fences import may_be_rounded

# With fewer inputs for each output, moving the channels takes as long as the faster kernel saves.
_FEWEST_INPUTS = 128
# The operators that make up biases, activations and their quantization.
_ELEMENTWISE = ("Add", "Div", "Erf", "Gelu", "Mul", "Pow", "Relu", "Sigmoid", "Tanh", *QDQ)
_IMAGE = "calib.image"  # Under this key, a tensor notes the same values with the channels first.


def respell_layers(model: ir.Model, any_cpu: bool) -> bool:
    """Rewrite the layers in place, and return whether any changed."""
    stays_float = _hide_the_integers.when(layer_weights).when(_is_misread_w8)
    convolving = (
        _multiply_by_convolving.when(layer_weights).when(_is_large_int8_sequence),
        _keep_the_channels_first.when(_reads_only_images),
    )
    changed = apply_rules(model, [stays_float, restore_gathered_rows], "OpenVINO")
    return (any_cpu and apply_rules(model, convolving, "OpenVINO")) or changed


@rewrites("Conv", "Gemm", "MatMul")
def _hide_the_integers(node: ir.Node, build: Builder) -> None:
    """Put a no-op Max after the weights, so that they are dequantized once and count as float."""
    node.replace_input_with(1, build.Max(-np.inf, operand(node, 1)))


@rewrites("MatMul")
def _multiply_by_convolving(node: ir.Node, build: Builder) -> ir.Value:
    """Write an INT8 MatMul as a 1x1 convolution, which is twice as fast without VNNI."""
    x, dense = operand(node), layer_weights(node)
    assert dense is not None
    # A tied table has these very bytes, which OpenVINO then saves only once.
    rows = known(dense, 0) if made_by(node.inputs[1], "Transpose") else known(dense, 0).T
    integers = np.ascontiguousarray(rows)[:, :, None, None]
    weights = build.DequantizeLinear(integers, *dense.inputs[1:], axis=0)
    image = x.meta.get(_IMAGE)
    if image is None:
        image = build.Transpose(build.Unsqueeze(x, [1]) if rank(x) == 3 else x, perm=[0, 3, 1, 2])
    return _channels_last(build, build.Conv(image, weights), like=x)


@rewrites(*_ELEMENTWISE)
def _keep_the_channels_first(node: ir.Node, build: Builder) -> ir.Value:
    """Run the node channels-first, so that it fuses and the next layer needs no transpose."""

    def moved(value: ir.Value) -> ir.Value | np.ndarray:
        if (array := array_of(value)) is None:
            return value.meta[_IMAGE]
        return array.reshape(-1, 1, 1) if array.ndim else value

    operands = list(filter(None, node.inputs))
    result = build.op(node.op_type, *map(moved, operands), **node.attributes)
    return _channels_last(build, result, like=next(x for x in operands if _IMAGE in x.meta))


def _channels_last(build: Builder, image: ir.Value, like: ir.Value) -> ir.Value:
    y = build.Transpose(image, perm=[0, 2, 3, 1])
    y = build.Squeeze(y, [1]) if rank(like) == 3 else y
    y.meta[_IMAGE] = image
    return y


def _is_rounded(x: ir.Value) -> bool:
    return made_by(x.meta.get(_IMAGE, x), "DequantizeLinear") is not None


def _is_misread_w8(node: ir.Node) -> bool:
    """Whether OpenVINO would mishandle this `w8` layer.

    It takes a 1x1 convolution for a MatMul, whatever the axes around it. And if the input was
    quantized for other layers, it would run this one in integers too, where its weights can
    overflow.
    """
    x = operand(node)
    return not _is_rounded(x) and (node.op_type == "Conv" or may_be_rounded(x))


def _is_large_int8_sequence(node: ir.Node) -> bool:
    x, is_large = operand(node), length(operand(node, 1), 0) >= _FEWEST_INPUTS
    return _is_rounded(x) and is_large and x.shape is not None and len(x.shape) in (3, 4)


def _reads_only_images(node: ir.Node) -> bool:
    """Whether every operand is a channels-first tensor, a scalar or a per-channel vector."""
    operands = list(filter(None, node.inputs))
    others = [array_of(x) for x in operands if _IMAGE not in x.meta]
    ranks = {rank(x) for x in operands if _IMAGE in x.meta}
    return len(ranks) == 1 and all(x is not None and x.ndim <= 1 for x in others)
