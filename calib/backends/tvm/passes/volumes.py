"""A convolution over one, two or three axes, as a call of a kernel for two.

In a volume, each slice of the output is an image of its own. The slices of the input under its
window are copied side by side, which takes far less time than the products do.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax, te, tirx

from calib.backends.rewrites.phases import Slide
from calib.backends.tvm.expressions import reshape, shape_expr, shape_of
from calib.backends.tvm.kernels import Layer
from calib.backends.tvm.sizes import Size, Sizes

RunKernel = Callable[[relax.Expr, Layer], relax.Expr]  # Takes the input in the layer's shape.

_STILL = Slide(1)


def convolve(
    builder: relax.BlockBuilder,
    x: relax.Expr,
    layer: Layer,
    window: Sequence[Slide],
    run: RunKernel,
) -> relax.Expr:
    """Run a layer on a channels-last `x`. Its geometry is that of `x` and `window`, not its own."""
    batch, *extents, channels = shape_of(x)
    places = [_places(extent, slide) for extent, slide in zip(extents, window, strict=True)]
    deep, down, across = (_STILL, _STILL, *window)[-3:]
    depth, height, width = (1, 1, *extents)[-3:]
    outputs, inputs = layer.weights.shape[:2]
    weights = layer.weights.reshape(outputs, inputs, deep.size, down.size, across.size)
    zero = layer.input_grid.zero_point if layer.input_grid else 0
    images = batch * _places(depth, deep)
    if deep == _STILL:
        shape: Sizes = (images, height, width, channels)
    elif down == across == _STILL:  # The depth can serve as the height.
        shape, down = (batch, depth, height * width, channels), deep
    elif layer.groups == 1:  # As channels, the slices keep the window fit for Winograd.
        x = _slices_side_by_side(builder, x, deep, zero, axis=4)
        shape, weights = (images, height, width, deep.size * channels), weights.swapaxes(1, 2)
    else:  # As rows, they keep the groups apart, and a depthwise layer depthwise.
        x = _slices_side_by_side(builder, x, deep, zero, axis=3)
        shape = (images, height * deep.size, width, channels)
        weights, down = _with_slices_as_rows(weights, down)
    layer = with_window(layer, shape, (down, across))
    layer = replace(layer, weights=weights.reshape(outputs, -1, down.size, across.size))
    return reshape(builder, run(reshape(builder, x, shape), layer), (batch, *places, outputs))


def with_window(layer: Layer, input_shape: Sizes, window: Sequence[Slide]) -> Layer:
    """The layer for images of this shape. A window of one axis moves across a single row."""
    _, strides, dilations, before, after = zip(*(_STILL, *window)[-2:], strict=True)
    batch, *extents, channels = input_shape
    height, width = (1, *extents)[-2:]
    shape = (batch, height, width, channels)
    return replace(
        layer, input_shape=shape, strides=strides, pads=before + after, dilations=dilations
    )


def _places(extent: Size, slide: Slide) -> Size:
    return (extent + slide.before + slide.after - slide.span) // slide.stride + 1


def _slices_side_by_side(
    builder: relax.BlockBuilder, x: relax.Expr, deep: Slide, zero: int, axis: int
) -> relax.Expr:
    """The volume with a slice for each place of the window, whose taps make a new `axis`."""
    sizes = list(shape_of(x))
    sizes[1] = _places(sizes[1], deep)
    sizes.insert(axis, deep.size)

    def gather(volume: te.Tensor, shape: list[tirx.Expr]) -> te.Tensor:
        def element(*index: tirx.Var) -> tirx.Expr:
            sample, place, *rest = (*index[:axis], *index[axis + 1 :])
            z = place * deep.stride + index[axis] * deep.dilation - deep.before
            is_inside = tirx.all(z >= 0, z < volume.shape[1])
            padding = tirx.const(zero, str(volume.dtype))
            return tirx.if_then_else(is_inside, volume(sample, z, *rest), padding)

        return te.compute(shape, element, name="slices")

    return builder.emit_te(gather, x, shape_expr(sizes))


def _with_slices_as_rows(weights: np.ndarray, down: Slide) -> tuple[np.ndarray, Slide]:
    """The weights and their slide for an image in which each row is followed by those behind it."""
    outputs, inputs, slices, _, columns = weights.shape
    rows = np.zeros((outputs, inputs, down.span, slices, columns), weights.dtype)
    rows[:, :, :: down.dilation] = weights.swapaxes(2, 3)
    return rows, Slide(
        down.span * slices, down.stride * slices, 1, down.before * slices, down.after * slices
    )
