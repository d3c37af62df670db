"""Pooling, resizing, and what detectors do with boxes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.relax.operators.layouts import from_onnx, to_onnx
from calib.graph.relax.writer import Size, UntranslatableError, Writer, fixed, rank

_SAMPLING = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


def _pooling(op_type: str) -> Callable[..., ir.Value]:
    def convert(write: Writer, x: ir.Value, layout: str, out_layout: str, **given: Any) -> ir.Value:
        is_maximum = op_type == "MaxPool"
        if not is_maximum and set(given["dilation"]) != {1}:
            raise UntranslatableError("is dilated")
        pooled = write.node(
            op_type,
            to_onnx(write, x, layout),
            kernel_shape=given["pool_size"],
            strides=given["strides"],
            pads=given["padding"],
            ceil_mode=int(given["ceil_mode"]),
            dilations=given["dilation"] if is_maximum else None,
            count_include_pad=None if is_maximum else int(given["count_include_pad"]),
        )
        return from_onnx(write, pooled, out_layout)

    return convert


def _image_sizes(write: Writer, x: ir.Value, layout: str) -> list[Size]:
    return [write.size(x, layout.index(letter)) for letter in "DHW" if letter in layout]


def _adaptive_pool(
    write: Writer, x: ir.Value, output_size: list[int] | None, layout: str, out_layout: str
) -> ir.Value:
    sizes, x = _image_sizes(write, x, layout), to_onnx(write, x, layout)
    if output_size is None:
        return from_onnx(write, x, out_layout)
    if set(output_size) == {1}:
        return from_onnx(write, write.GlobalAveragePool(x), out_layout)
    pairs = list(zip(map(fixed, sizes), output_size, strict=True))
    if not any(size % count for size, count in pairs):
        window = [size // count for size, count in pairs]
        x = write.AveragePool(x, kernel_shape=window, strides=window)
        return from_onnx(write, x, out_layout)
    for axis, (size, count) in enumerate(pairs, 2):  # The windows differ in length, and overlap.
        ends = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        means = [write.ReduceMean(write.slice(x, axis, *pair), axes=[axis]) for pair in ends]
        x = write.Concat(*means, axis=axis)
    return from_onnx(write, x, out_layout)


def _resize(
    write: Writer, x: ir.Value, wanted: list[Size], layout: str, method: str, **given: Any
) -> ir.Value:
    sampling = given["coordinate_transformation_mode"]
    if sampling not in _SAMPLING or (method == "cubic" and len(wanted) != 2):
        raise UntranslatableError(f"samples with {method} and {sampling}")
    pairs = list(zip(_image_sizes(write, x, layout), wanted, strict=True))
    rounding = given["rounding_method"] or ("round" if sampling == "align_corners" else "floor")
    factors = [b / a if isinstance(a, int) and isinstance(b, int) else 0.5 for a, b in pairs]
    is_whole = not any(factor % 1 for factor in factors)
    leading = [write.size(x, layout.index(letter)) for letter in "NC"]
    x = to_onnx(write, x, layout)
    if method == "nearest_neighbor" and rounding == "round":
        if not (is_whole and "half_pixel" in sampling):
            for axis, pair in enumerate(pairs, 2):
                x = write.Gather(x, _nearest_even(write, *pair, sampling), axis=axis)
            return from_onnx(write, x, layout)
        sampling, rounding = "asymmetric", "floor"  # The same pixels, as exporters ask for them.
    target = (np.array([1, 1, *factors], np.float32),) if is_whole else (None, leading + wanted)
    resized = write.Resize(
        x,
        None,
        *target,
        mode=method.removesuffix("_neighbor"),
        coordinate_transformation_mode=sampling,
        nearest_mode=rounding if method == "nearest_neighbor" else None,
        cubic_coeff_a=given["cubic_alpha"] if method == "cubic" else None,
        exclude_outside=given["cubic_exclude"] if method == "cubic" else None,
    )
    return from_onnx(write, resized, layout)


def _nearest_even(write: Writer, size: Size, wanted: Size, sampling: str) -> ir.Value:
    """Where each new pixel comes from. ONNX's Resize cannot round a tie to the even side."""
    zero, half, one = map(np.float32, (0, 0.5, 1))
    old, new = (write.scalar(each, ir.DataType.FLOAT) for each in (size, wanted))
    at, last = write.Range(zero, new, one), write.Sub(old, one)
    if sampling == "align_corners":
        at = write.Mul(at, write.Div(last, write.Max(write.Sub(new, one), one)))
    elif sampling == "asymmetric" or (sampling == "pytorch_half_pixel" and wanted == 1):
        at = write.Mul(at, write.Div(old, new))
    else:
        at = write.Sub(write.Mul(write.Add(at, half), write.Div(old, new)), half)
    return write.cast(write.Clip(write.Round(at), zero, last), ir.DataType.INT64)


def _pixel_shuffle(write: Writer, x: ir.Value, upscale_factor: int) -> ir.Value:
    if rank(x) != 4:
        raise UntranslatableError(f"reads a tensor of {rank(x)} axes")
    return write.DepthToSpace(x, blocksize=upscale_factor, mode="CRD")


def _grid_sample(write: Writer, x: ir.Value, grid: ir.Value, layout: str, **given: Any) -> ir.Value:
    if layout != "NCHW":
        raise UntranslatableError(f"has the layout {layout}")
    return write.GridSample(
        x,
        write.transpose(grid, [0, 2, 3, 1]),
        mode=given["method"],
        padding_mode=given["padding_mode"],
        align_corners=int(given["align_corners"]),
    )


def _roi_align(write: Writer, x: ir.Value, boxes: ir.Value, layout: str, **given: Any) -> ir.Value:
    """RoiAlign, where each box is the index of its image followed by its corners."""
    if given["mode"] != "avg":
        raise UntranslatableError(f"has the mode {given['mode']!r}")
    regions = write.RoiAlign(
        to_onnx(write, x, layout),
        write.slice(boxes, 1, 1, 5),
        write.cast(write.Gather(boxes, np.int64(0), axis=1), ir.DataType.INT64),
        output_height=given["pooled_size"][0],
        output_width=given["pooled_size"][1],
        sampling_ratio=max(given["sample_ratio"], 0),
        spatial_scale=given["spatial_scale"],
        coordinate_transformation_mode="half_pixel" if given["aligned"] else "output_half_pixel",
    )
    return from_onnx(write, regions, layout)


def _suppression(
    write: Writer, boxes: ir.Value, scores: ir.Value, *limits: ir.Value, output_format: str
) -> tuple[ir.Value, ir.Value]:
    """The boxes that are kept, and how many they are."""
    if output_format != "onnx":
        raise UntranslatableError(f"has the output format {output_format!r}")
    most, *thresholds = (write.Reshape(each, [1]) for each in limits)
    most = write.cast(most, ir.DataType.INT64)
    kept = write.NonMaxSuppression(boxes, scores, most, *thresholds)
    write.trusts_declared_sizes = False  # Relax declares a row for every box, and gives fewer.
    return kept, write.Gather(write.Shape(kept), [0])


OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"nn.max_pool{n}d": _pooling("MaxPool") for n in (1, 2, 3)},
    **{f"nn.avg_pool{n}d": _pooling("AveragePool") for n in (1, 2, 3)},
    **{f"nn.adaptive_avg_pool{n}d": _adaptive_pool for n in (1, 2, 3)},
    "image.resize2d": _resize,
    "image.resize3d": _resize,
    "image.grid_sample": _grid_sample,
    "nn.pixel_shuffle": _pixel_shuffle,
    "vision.roi_align": _roi_align,
    "vision.all_class_non_max_suppression": _suppression,
}
