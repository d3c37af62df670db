"""What each built-in backend runs in integers. Plans are made from these tables alone.

It is imported only to plan: a child process that just runs a model starts faster without it.
"""

from dataclasses import replace
from functools import partial
from itertools import product

from calib.formats.format import (
    E4M3,
    FP8,
    INT8,
    INT8_WEIGHTS,
    PAIRED_WEIGHTS,
    W4_BY_SIZE,
    W4A8_BY_SIZE,
    W8,
    W8A8,
    W8A8_DYNAMIC,
    W8A16,
)
from calib.graph.operators import Role, operators_in
from calib.graph.recurrent import RECURRENT, Recurrence
from calib.graph.rules import Layer
from calib.plan.placement import ATTENTION, BRIDGES, LAYERS, Kernel, Placement, kernels

_SMALL_DENSE_LAYER = 256 * 256  # In weights.
_NARROW_STATE = 256  # With a smaller hidden state, a Scan's overhead exceeds what integers save.
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_EVERY_LAYER = operators_in(Role.LAYER)
_KEEP_VALUES = operators_in(Role.MOVE, Role.SELECT)
# The layer before it adds the skip connection to its own sums.
_FUSED_ADD = Kernel("Add", fused=True)
# The runtime dequantizes the weights and uses its float kernel, so only the file is smaller.
_WEIGHTS_ONLY = kernels(_EVERY_LAYER, format=W8, spatial_axes=3, cost=1)
_TABLES = (W8, *W4_BY_SIZE.values())
_DENSE = ("Gemm", "MatMul")
_FOUR_BITS = tuple(
    Kernel(name, format, cost=cost)
    for formats, cost in ((W4A8_BY_SIZE, 0.7), (W4_BY_SIZE, 1.0))
    for format in formats.values()
    for name in _DENSE
)


def onnxruntime(any_cpu: bool) -> Placement:
    """For `any_cpu`, weights are kept from overflowing the kernels of a CPU without VNNI."""
    cost = _integer_cost(any_cpu)
    # Its integer convolutions are channels-last and its float ones are not, so a value that passes
    # between the two is transposed as well as converted.
    convolution = Kernel(
        "Conv", spatial_axes=3, bias="int32", rounds_output=True, cost=cost, conversion=60
    )
    dense = (
        Kernel("Gemm", bias="int32", cost=cost, conversion=10),
        Kernel("MatMul", bias="row", cost=cost, conversion=10),
    )
    # A convolution cannot be dynamic, since its fast kernel writes only integers.
    dynamic = (replace(row, format=W8A8_DYNAMIC, bias="float", conversion=30) for row in dense)
    rows = [replace(convolution, where=_is_depthwise, cost=1)]
    for row in (convolution, replace(convolution, operator="ConvTranspose"), *dense, *dynamic):
        if any_cpu:
            rows.append(replace(row, weights=INT8_WEIGHTS.unsigned(), where=_is_minor))
        rows.append(replace(row, weights=PAIRED_WEIGHTS if any_cpu else INT8_WEIGHTS))
    combining = kernels(operators_in(Role.COMBINE) - {"ReduceMean"}, rounds_output=True)
    rows += [*_WEIGHTS_ONLY, *_FOUR_BITS, *_onnxruntime_recurrent(any_cpu), *combining]
    return Placement(layers=frozenset(), bridges=_KEEP_VALUES, kernels=tuple(rows), tables=_TABLES)


def _onnxruntime_recurrent(any_cpu: bool) -> list[Kernel]:
    """The rows for recurrent layers: a fused kernel for a dynamic LSTM, and a Scan for the rest."""
    row = partial(Kernel, weights=PAIRED_WEIGHTS if any_cpu else INT8_WEIGHTS, cost=0.6)
    rows = [row("LSTM", W8A8_DYNAMIC)]
    for name, format in product(RECURRENT, (W8A8_DYNAMIC, W8A8)):
        rows.append(row(name, format, where=_has_narrow_state, cost=2))
        rows.append(row(name, format, cost=0.8))
    return [*rows, *kernels(RECURRENT, format=W8, cost=1)]


def openvino(any_cpu: bool) -> Placement:
    weights = PAIRED_WEIGHTS if any_cpu else INT8_WEIGHTS
    row = partial(Kernel, weights=weights, spatial_axes=3, cost=_integer_cost(any_cpu))
    rows = (
        # A convolution fuses the activation and the requantization after it at no cost.
        *kernels(_CONVOLUTIONS, where=_is_depthwise, spatial_axes=3, bias="int32", cost=1),
        *(row(name, bias="int32") for name in _CONVOLUTIONS),
        row("Gemm", bias="int32", conversion=20),
        row("MatMul", bias="int32", conversion=20),
        # Finding the scale would take longer than all of a depthwise layer's work.
        *(row(name, W8A8_DYNAMIC, where=_has_pairs, conversion=40) for name in sorted(LAYERS)),
        *_WEIGHTS_ONLY,
        *_FOUR_BITS,
    )
    return Placement(layers=frozenset(), kernels=rows, tables=_TABLES)


def relay(rounds_tables: bool = True) -> Placement:
    rows = (Kernel("ConvTranspose"), _FUSED_ADD)
    return Placement(kernels=rows, tables=(W8,) if rounds_tables else ())


def tvm(int8_attention: bool) -> Placement:
    """TVM's kernels. One plan serves every target, so costs lie between VNNI and plain AVX2."""
    layers = partial(kernels, _EVERY_LAYER, spatial_axes=3)
    depthwise = partial(kernels, _CONVOLUTIONS, spatial_axes=3, where=_is_depthwise)
    rows = (
        # Depthwise layers are bound by memory, so the format makes little difference.
        *depthwise(cost=0.8),
        *depthwise(format=W8A16, cost=0.9),
        *depthwise(format=W8A8_DYNAMIC, cost=1.3),
        *depthwise(format=W8, cost=1),
        # Static quantization is fused into whichever kernel comes before, so conversion is free.
        *layers(cost=0.4),
        *layers(format=W8A16, cost=0.7),
        *layers(format=W8A8_DYNAMIC, cost=0.5, conversion=20),
        *layers(format=W8, cost=1.1),
        *kernels(RECURRENT, format=W8A8_DYNAMIC, cost=0.5),
        *kernels(RECURRENT, format=W8A8, cost=0.5),
        *kernels(RECURRENT, format=W8, cost=0.9),
        *_FOUR_BITS,
        _FUSED_ADD,
        Kernel("Concat", fused=True),
        *kernels([ATTENTION] if int8_attention else []),
    )
    return Placement(layers=frozenset(), kernels=rows, tables=_TABLES)


def tensorrt() -> Placement:
    rows = (
        # Releases disagree on which axis holds a ConvTranspose's channels.
        Kernel("ConvTranspose", weights=INT8, spatial_axes=3),
        Kernel(ATTENTION),
        _FUSED_ADD,
        *kernels(_KEEP_VALUES, fused=True),  # TensorRT moves Q/DQ up through these.
        Kernel("ConvTranspose", FP8, weights=E4M3, spatial_axes=3),
        *kernels(LAYERS, format=FP8, spatial_axes=3),
        *(
            Kernel(name, format, replace(format.weights, positive_scales=True), cost=1)
            for format in W4_BY_SIZE.values()
            for name in _DENSE
            if format.weights
        ),
    )
    return Placement(
        spatial_axes=3,
        bridges=BRIDGES - {"ReduceMean"},
        kernels=rows,
        signed_activations=True,
        float_weights=True,
        lacks=(("w4a8", "TensorRT multiplies 4-bit weights only by float inputs"),),
    )


def _integer_cost(any_cpu: bool) -> float:
    """An integer multiply-add's time relative to float. A file for any CPU assumes no VNNI."""
    return 0.7 if any_cpu else 0.3


def _is_depthwise(layer: Layer) -> bool:
    """Depthwise kernels add in 32 bits on every CPU, so their weights need no limit."""
    return layer.is_depthwise


def _has_narrow_state(layer: Layer) -> bool:
    return isinstance(layer, Recurrence) and layer.width < _NARROW_STATE


def _has_pairs(layer: Layer) -> bool:
    return not layer.is_depthwise


def _is_minor(layer: Layer) -> bool:
    """Whether the slower kernel for uint8 weights, which need no limit either, costs little.

    That holds for small dense layers, and for those with odd channels, such as a stem, which
    miss the fast kernel anyway.
    """
    if layer.spatial_axes:
        return layer.shape[1 - layer.channel_axis] % 2 == 1
    return layer.tensor.size <= _SMALL_DENSE_LAYER
