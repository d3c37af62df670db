"""What each built-in backend runs in integers. Plans are made from these tables alone.

It is imported only to plan: a child process that just runs a model starts faster without it.
"""

from functools import partial

from calib.formats.format import INT8, INT8_WEIGHTS, PAIRED_WEIGHTS
from calib.graph.operators import Role, operators_in
from calib.graph.rules import Layer
from calib.plan.placement import ATTENTION, BRIDGES, LAYERS, Bias, Kernel, Placement, kernels

_SMALL_DENSE_LAYER = 256 * 256  # weights
_KEEP_VALUES = operators_in(Role.MOVE, Role.SELECT)
# The layer before it adds the skip connection to its own sums.
_FUSED_ADD = Kernel("Add", fused=True)


def onnxruntime(any_cpu: bool) -> Placement:
    """For `any_cpu`, weights are kept from overflowing the kernels of a CPU without VNNI."""
    rows: list[Kernel] = []
    for name in sorted(LAYERS):
        bias: Bias = "row" if name == "MatMul" else "int32"
        row = partial(Kernel, name, spatial_axes=3, bias=bias, rounds_output=name == "Conv")
        if any_cpu:
            rows.append(row(where=_is_depthwise))
            rows.append(row(weights=INT8_WEIGHTS.unsigned(), where=_is_minor))
        rows.append(row(weights=PAIRED_WEIGHTS if any_cpu else INT8_WEIGHTS))
    combining = operators_in(Role.COMBINE) - {"ReduceMean"}
    rows += kernels(combining, rounds_output=True)
    return Placement(layers=frozenset(), bridges=_KEEP_VALUES, kernels=tuple(rows))


def openvino(any_cpu: bool) -> Placement:
    paired = kernels(LAYERS, weights=PAIRED_WEIGHTS, where=_has_pairs, spatial_axes=3, bias="int32")
    return Placement(spatial_axes=3, integer_bias=True, kernels=paired if any_cpu else ())


def relay() -> Placement:
    return Placement(kernels=(_FUSED_ADD,))


def tvm(int8_attention: bool) -> Placement:
    return Placement(kernels=(_FUSED_ADD, *kernels([ATTENTION] if int8_attention else [])))


def tensorrt() -> Placement:
    rows = (
        # Releases disagree on which axis holds a ConvTranspose's channels.
        Kernel("ConvTranspose", weights=INT8, spatial_axes=3),
        Kernel(ATTENTION),
        _FUSED_ADD,
        *kernels(_KEEP_VALUES, fused=True),  # TensorRT moves the rounding up through these.
    )
    return Placement(
        spatial_axes=3,
        bridges=BRIDGES - {"ReduceMean"},
        kernels=rows,
        signed_activations=True,
        float_weights=True,
    )


def _is_depthwise(layer: Layer) -> bool:
    """Their kernels add in 32 bits on every CPU, so their weights need no limit."""
    return layer.is_depthwise


def _has_pairs(layer: Layer) -> bool:
    return not layer.is_depthwise


def _is_minor(layer: Layer) -> bool:
    """Whether the slower kernel for uint8 weights, which need no limit either, costs little.

    That holds for small dense layers, and for those with odd channels, such as a stem, which
    miss the fast kernel anyway.
    """
    if layer.spatial_axes:
        return layer.weights.shape[1] % 2 == 1
    return layer.weights.size <= _SMALL_DENSE_LAYER
