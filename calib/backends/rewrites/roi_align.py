"""RoiAlign in gathers and products. It is bilinear, so each axis gets weights of its own."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.indexing import lengths
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import UnsupportedError, attribute, operand

# Samples that adapt to their box lie over half a pixel apart, so these cover a pixel's reach.
_SAMPLES_NEAR_A_PIXEL = 6


@dataclass(frozen=True)
class _Bins:
    """The bins of all boxes along one axis of the image."""

    build: Builder
    pixels: int
    count: int
    starts: ir.Value  # [boxes, bins, 1]
    width: ir.Value  # [boxes, 1, 1]

    def taps(self, samples: int) -> tuple[ir.Value, ir.Value]:
        """The pixels that each bin reads, and their weights: [boxes, bins, 2 * samples]."""
        build = self.build
        fractions = build.constant((np.arange(samples) + 0.5) / samples, like=self.width)
        places, inside = self._clamped(build.Add(self.starts, build.Mul(self.width, fractions)))
        low = build.Floor(places)
        high, share = build.Min(build.Add(low, 1), self.pixels - 1), build.Sub(places, low)
        weights = (build.Where(inside, each, 0) for each in (build.Sub(1, share), share))
        pixels = build.cast(build.Concat(low, high, axis=2), ir.DataType.INT64)
        return pixels, build.Concat(*weights, axis=2)

    def matrix(self) -> ir.Value:
        """Each pixel's weight in a bin that has a sample for each pixel: [boxes, bins, pixels]."""
        build = self.build
        starts, width = (build.Unsqueeze(each, [3]) for each in (self.starts, self.width))
        pixels = build.constant(np.arange(self.pixels)[:, None], like=width)
        samples = build.Ceil(width)
        divisor = build.Max(samples, 1)
        spacing = build.Max(build.Div(width, divisor), 1e-6)
        first = build.Floor(
            build.Sub(build.Div(build.Sub(build.Sub(pixels, 1), starts), spacing), 1)
        )
        near = build.constant(np.arange(_SAMPLES_NEAR_A_PIXEL), like=width)
        numbers = build.Add(build.Max(first, 0), near)
        places, inside = self._clamped(
            build.Add(starts, build.Mul(build.Add(numbers, 0.5), spacing))
        )
        weights = build.Relu(build.Sub(1, build.Abs(build.Sub(places, pixels))))
        weights = build.Where(build.And(inside, build.Less(numbers, samples)), weights, 0)
        return build.reduce("ReduceSum", build.Div(weights, divisor), [3], keepdims=0)

    def _clamped(self, places: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A sample up to a pixel outside the image moves to its edge; one beyond counts as zero."""
        build = self.build
        inside = build.And(build.GreaterOrEqual(places, -1), build.LessOrEqual(places, self.pixels))
        return build.Min(build.Relu(build.Where(inside, places, 0)), self.pixels - 1), inside


@rewrites("RoiAlign")
def spell_out_roi_align(node: ir.Node, build: Builder) -> ir.Value:
    rows, columns = _bins(node, build, 2, "output_height"), _bins(node, build, 3, "output_width")
    if samples := attribute(node, "sampling_ratio", 0):
        return _by_gathering(node, build, rows, columns, samples)
    if attribute(node, "mode") == "max":
        raise UnsupportedError("mode='max' needs a sampling_ratio")
    return _by_multiplying(node, build, rows, columns)


def _bins(node: ir.Node, build: Builder, axis: int, count_name: str) -> _Bins:
    corners = build.Mul(operand(node, 1), attribute(node, "spatial_scale", 1.0))
    start, end = (
        build.Unsqueeze(build.slice(corners, 1, column, column + 1), [2])
        for column in (3 - axis, 5 - axis)
    )
    extent = build.Sub(end, start)
    if attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel":
        start = build.Sub(start, 0.5)
    else:
        extent = build.Max(extent, 1)
    count = attribute(node, count_name, 1)
    width = build.Div(extent, count)
    offsets = build.Mul(width, build.constant(np.arange(count)[:, None], like=width))
    return _Bins(build, lengths(operand(node))[axis], count, build.Add(start, offsets), width)


def _by_gathering(
    node: ir.Node, build: Builder, rows: _Bins, columns: _Bins, samples: int
) -> ir.Value:
    x, images = operand(node), build.Reshape(operand(node, 2), [-1, 1, 1, 1, 1])
    y_pixels, y_weights = (build.Unsqueeze(each, [3, 4]) for each in rows.taps(samples))
    x_pixels, x_weights = (build.Unsqueeze(each, [1, 2]) for each in columns.taps(samples))
    lines = build.Add(build.Mul(images, rows.pixels), y_pixels)
    table = build.Reshape(build.Transpose(x, perm=[0, 2, 3, 1]), [-1, lengths(x)[1]])
    values = build.Gather(table, build.Add(build.Mul(lines, columns.pixels), x_pixels))
    weighted = build.Mul(values, build.Unsqueeze(build.Mul(y_weights, x_weights), [5]))
    if attribute(node, "mode") == "max":
        pooled = build.reduce("ReduceMax", weighted, [2, 4], keepdims=0)
    else:
        pooled = build.Div(build.reduce("ReduceSum", weighted, [2, 4], keepdims=0), samples**2)
    return build.Transpose(pooled, perm=[0, 3, 1, 2])


def _by_multiplying(node: ir.Node, build: Builder, rows: _Bins, columns: _Bins) -> ir.Value:
    x = operand(node)
    batch, channels, height, width = lengths(x)
    images = build.Reshape(operand(node, 2), [-1, 1, 1, 1])
    is_own = build.Equal(images, np.arange(batch, dtype=np.int64)[:, None])
    weights = build.Where(is_own, build.Unsqueeze(rows.matrix(), [2]), 0)
    lines = build.Reshape(build.Transpose(x, perm=[0, 2, 1, 3]), [batch * height, -1])
    pooled = build.MatMul(build.Reshape(weights, [-1, batch * height]), lines)
    pooled = build.MatMul(
        build.Reshape(pooled, [-1, rows.count * channels, width]),
        build.Transpose(columns.matrix(), perm=[0, 2, 1]),
    )
    pooled = build.Reshape(pooled, [-1, rows.count, channels, columns.count])
    return build.Transpose(pooled, perm=[0, 2, 1, 3])
