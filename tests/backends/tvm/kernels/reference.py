"""Layers with random weights, what they should give in plain NumPy, and what a kernel gives."""

import numpy as np
import tvm

from calib.backends.tvm.kernels import Layer
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.passes.groups import LAYER
from calib.backends.tvm.tir_pipeline import TIR_PIPELINE
from calib.formats import Encoding, Format
from calib.formats.format import UINT8

WORDS = Encoding(Format("int16"), 1.0, 0)


def grid(scale, zero_point):
    return Encoding(UINT8, scale, zero_point)


def random_layer(shape, outputs, size=(1, 1), *, format="w8a8", seed=0, **fields):
    """A layer whose output is float, and holds its raw sums unless `fields` say otherwise."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(0, 32, (outputs, shape[3] // fields.get("groups", 1), *size))
    weights = weights.round().clip(-127, 127)
    defaults = {"weights": weights.astype(np.float32), "bias": np.zeros(outputs, np.float32)}
    if format != "float":
        defaults["weights"] = weights.astype(np.int8)
        defaults["input_grid"] = {"w8a8": grid(1.0, 119), "w8a16": WORDS, "w8": None}[format]
        defaults["weight_scales"] = np.ones(outputs, np.float32)
    return Layer(shape, **{**defaults, **fields})


def random_tensor(shape, encoding, seed=1):
    """Floats and words are small whole numbers, so that their sums are exact in any order."""
    values = np.random.default_rng(seed).integers(0, 256, shape)
    if encoding and encoding.dtype == np.int16:
        return (values * 5 - 640).astype(np.int16)
    return values.astype(np.uint8) if encoding else (values // 8 - 16).astype(np.float32)


def exact_sums(layer, x):
    top, left, bottom, right = layer.pads
    centred = x.astype(np.int64) - (layer.input_grid.zero_point if layer.input_grid else 0)
    padded = np.pad(centred, [(0, 0), (top, bottom), (left, right), (0, 0)])
    batch, height, width, _ = layer.output_shape
    weights = layer.weights.astype(np.int64).reshape(layer.groups, -1, *layer.weights.shape[1:])
    sums = 0
    for i, j in np.ndindex(layer.weights.shape[2:]):
        moved = padded[:, i * layer.dilations[0] :, j * layer.dilations[1] :]
        taps = moved[:, :: layer.strides[0], :: layer.strides[1]][:, :height, :width]
        taps = taps.reshape(batch, height, width, layer.groups, -1)
        sums = sums + np.einsum("nhwgi,goi->nhwgo", taps, weights[..., i, j])
    return sums.reshape(layer.output_shape)


def fma(a, b, c):
    a, b, c = (np.asarray(v).astype(np.float32).astype(np.float64) for v in (a, b, c))
    return (a * b + c).astype(np.float32)


def expected(layer, x, residual=None):
    """The arithmetic that docs/tvm-kernels.md defines."""
    (step, zero_point), (residual_step, residual_zero) = (
        (each.scale, each.zero_point) if each else (1.0, 0)
        for each in (layer.output_grid, layer.residual_grid)
    )
    scales = 1.0
    if layer.weight_scales is not None:
        scales = layer.weight_scales.astype(np.float64) * (layer.input_grid or WORDS).scale
    bias = layer.bias.astype(np.float64) - residual_zero * residual_step
    value = fma(exact_sums(layer, x), scales / step, bias / step)
    if layer.has_residual:
        value = fma(residual, residual_step / step, value)
    value = value.clip(*(np.float32(bound / step) for bound in layer.clamp))
    if layer.output_grid:
        return (
            (np.rint(value) + zero_point)
            .clip(*layer.output_grid.format.levels)
            .astype(layer.output_grid.dtype)
        )
    return value


def compile_kernel(kernel, cpu):
    function = kernel.function.with_attr({"global_symbol": "main", LAYER: "test"})
    return tvm.tirx.build(function, cpu.target, TIR_PIPELINE)


def run(kernel, cpu, layer, x, residual=None):
    output = np.full(layer.output_shape, 77, element_type(layer.output_grid))
    arrays = [x, *kernel.constants, *([residual] if layer.has_residual else []), output]
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    compile_kernel(kernel, cpu)["main"](*tensors)
    return tensors[-1].numpy()


def assert_exact(kernel, cpu, layer, x=None):
    x = random_tensor(layer.input_shape, layer.input_grid) if x is None else x
    residual = random_tensor(layer.output_shape, layer.residual_grid, seed=2)
    actual = run(kernel, cpu, layer, x, residual)
    np.testing.assert_array_equal(actual, expected(layer, x, residual), strict=True)
