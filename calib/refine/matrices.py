"""A layer as a matrix product, so that passes need not tell a convolution from a dense layer.

Weights are [groups, outputs, terms]. Inputs are patches, [groups, rows, terms]. A term is one input
channel at one place in the window.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calib.graph.rules import Layer

_STEM_CHANNELS = 4  # As many as a colour image with transparency has.


def is_product(layer: Layer) -> bool:
    """Whether the layer is a plain product with finite float32 weights, as this module needs."""
    return (
        layer.node.op_type != "ConvTranspose"
        and not layer.node.attributes.get_int("transA", 0)
        and layer.tensor.dtype.numpy() == np.float32
        and bool(np.isfinite(layer.weights).all())
    )


def keeps_channels_apart(layer: Layer) -> bool:
    """Whether it is depthwise, with one output for each input channel or several."""
    return layer.groups > 1 and layer.shape[1] == 1


def is_stem(layer: Layer) -> bool:
    """Whether it is a first convolution, with a window on the few channels of an image or sound."""
    return window_size(layer) > 1 and input_channels(layer) <= _STEM_CHANNELS


def window_size(layer: Layer) -> int:
    return math.prod(layer.shape[2:])


def input_channels(layer: Layer) -> int:
    return layer.groups * layer.shape[1 - layer.channel_axis]


def channel_shape(layer: Layer) -> tuple[int, ...]:
    """The shape of one factor for each channel of the layer's input."""
    return input_channels(layer), *[1] * layer.spatial_axes


def as_matrices(layer: Layer, weights: np.ndarray) -> np.ndarray:
    """An array shaped like the layer's weights, as [groups, outputs, terms]."""
    outputs_first = weights.T if layer.channel_axis else weights
    return outputs_first.reshape(layer.groups, layer.channels // layer.groups, -1)


def from_matrices(layer: Layer, matrices: np.ndarray) -> np.ndarray:
    weights = matrices[0].T if layer.channel_axis else matrices.reshape(layer.shape)
    return np.ascontiguousarray(weights)


def by_term(layer: Layer, by_channel: np.ndarray) -> np.ndarray:
    """One value for each input channel, as [groups, 1, terms]."""
    return by_channel.repeat(window_size(layer)).reshape(layer.groups, 1, -1)


def along_inputs(layer: Layer, by_channel: np.ndarray) -> np.ndarray:
    """One value for each input channel, shaped to multiply the weights."""
    if layer.channel_axis:
        return by_channel[:, None]
    rows = by_channel.reshape(layer.groups, -1, *[1] * layer.spatial_axes)
    return rows if len(rows) == 1 else rows.repeat(layer.channels // len(rows), axis=0)


def along_outputs(layer: Layer, by_channel: np.ndarray) -> np.ndarray:
    """One value for each output channel, shaped to multiply the weights."""
    return by_channel.reshape(-1, *[1] * (len(layer.shape) - 1 - layer.channel_axis))


def patches(layer: Layer, x: np.ndarray, most: int, random: np.random.Generator) -> np.ndarray:
    """The input patches (im2col) at up to `most` random positions: [groups, rows, terms]."""
    if not layer.spatial_axes:
        rows = x.reshape(-1, x.shape[-1])
        return rows[_chosen(len(rows), most, random)][np.newaxis]
    reads = _reads(layer, x.shape[2:])
    samples, places = np.divmod(_chosen(len(x) * len(reads), most, random), len(reads))
    # Gathering from one channel's map at a time stays in the cache.
    maps, positions = x.reshape(*x.shape[:2], -1), reads[places]
    parts = [maps[n].take(positions[samples == n], axis=1) for n in np.unique(samples)]
    values = np.concatenate(parts, axis=1)
    values[:, positions < 0] = 0
    by_group = values.reshape(layer.groups, -1, *positions.shape).swapaxes(1, 2)
    return by_group.reshape(layer.groups, len(positions), -1)


def patch_sum(layer: Layer, x: np.ndarray) -> tuple[np.ndarray, int]:
    """The sum of all patches, as [groups, 1, terms], and their number."""
    if not layer.spatial_axes:
        rows = x.reshape(-1, x.shape[-1])
        return rows.sum(axis=0, dtype=np.float64).reshape(1, 1, -1), len(rows)
    sums, count = _padded(layer, x.sum(axis=0, keepdims=True)), len(x)
    for axis, (stride, dilation, span) in enumerate(_geometry(layer), start=2):
        # One axis at a time, the places make way for the window's positions.
        along, end = np.moveaxis(sums, axis, 0), sums.shape[axis] - span + 1
        seen = [along[start : start + end : stride] for start in range(0, span, dilation)]
        sums, count = np.stack([each.sum(axis=0) for each in seen], axis), count * len(seen[0])
    return sums.astype(np.float64).reshape(layer.groups, 1, -1), count


def _chosen(count: int, most: int, random: np.random.Generator) -> np.ndarray:
    return np.arange(count) if count <= most else np.sort(random.choice(count, most, False))


def _reads(layer: Layer, sizes: tuple[int, ...]) -> np.ndarray:
    """Where in a flattened map each window reads, or -1 in the padding: [places, window]."""
    strides, dilations, spans = zip(*_geometry(layer), strict=True)
    numbered = np.arange(1, math.prod(sizes) + 1).reshape(1, 1, *sizes)
    windows = sliding_window_view(_padded(layer, numbered)[0, 0] - 1, spans)
    steps = (slice(None, None, step) for step in (*strides, *dilations))
    return windows[tuple(steps)].reshape(-1, window_size(layer))


def _geometry(layer: Layer) -> list[tuple[int, int, int]]:
    """The window's stride, dilation and span along each spatial axis."""
    attributes, ones = layer.node.attributes, [1] * layer.spatial_axes
    strides, dilations = (attributes.get_ints(name, ones) for name in ("strides", "dilations"))
    spans = [(size - 1) * d + 1 for size, d in zip(layer.shape[2:], dilations, strict=True)]
    return list(zip(strides, dilations, spans, strict=True))


def _padded(layer: Layer, x: np.ndarray) -> np.ndarray:
    rank, attributes = layer.spatial_axes, layer.node.attributes
    pads = attributes.get_ints("pads", [0] * 2 * rank)
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if (mode := attributes.get_string("auto_pad", "")).startswith("SAME"):
        for axis, (stride, _, span) in enumerate(_geometry(layer)):
            size = x.shape[2 + axis]
            total = max((size - 1) // stride * stride + span - size, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            padding[axis] = (before, total - before)
    return np.pad(x, [(0, 0), (0, 0), *padding]) if np.any(padding) else x
