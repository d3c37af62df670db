"""The dense kernel and tables against NumPy. One build takes every number of rows."""

from dataclasses import replace

import numpy as np
import pytest
import tvm

from calib.backends.tvm.cpu import NAMES, find_cpu
from calib.backends.tvm.kernels import build_kernel
from calib.backends.tvm.kernels.dense import Dense
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS
from calib.backends.tvm.kernels.table import build_table
from calib.backends.tvm.kernels.words import Blocks
from calib.backends.tvm.sizes import free_axis
from tests.backends.tvm.kernels.reference import WORDS, compile_kernel, grid, random_tensor

ROWS = (0, 1, 2, 5, 9, 70, 151)
GRIDS = {"w8a8": grid(1.0, 119), "w8a16": WORDS, "w4a8": grid(1.0, 128), "w8": None, "w4": None}


def dense(format, depth=75, outputs=37, block=32, rows=None, **fields):
    """Its scales are powers of two, so sums of small whole numbers are exact in any order."""
    rng, top = np.random.default_rng(0), 8 if "w4" in format else 128
    levels = rng.integers(-top, top, (outputs, depth, 1, 1), np.int8)
    scales = rng.choice(np.float32([-1, 0.5, 2]), (outputs, -(-depth // block)))
    defaults = {
        "input_grid": GRIDS[format],
        "weight_scales": np.ones(outputs, np.float32),
        "blocks": Blocks(block, scales) if "w4" in format else None,
    }
    shape = (1, 1, rows or free_axis("rows"), depth)
    return Dense(shape, levels, np.zeros(outputs, np.float32), **(defaults | fields))


def restored(layer):
    levels = layer.weights[:, :, 0, 0].astype(np.float64)
    if layer.blocks is None:
        return levels
    return levels * layer.blocks.scales.repeat(layer.blocks.size, 1)[:, : levels.shape[1]]


def product(layer, x):
    zero_point = layer.input_grid.zero_point if layer.input_grid else 0
    return ((x.astype(np.float64) - zero_point) @ restored(layer).T).astype(np.float32)


def compiled(kernel, cpu):
    function = compile_kernel(kernel, cpu)["main"]

    def call(x, shape):
        arrays = [x, *kernel.constants, np.full(shape, 77, np.float32)]
        tensors = list(map(tvm.runtime.tensor, arrays))
        function(*tensors)
        return tensors[-1].numpy()

    return call


def multiplier(layer, cpu):
    call = compiled(build_kernel(layer, cpu), cpu)
    return lambda x: call(x[None, None], (1, 1, len(x), len(layer.bias)))[0, 0]


@pytest.mark.parametrize(
    ("format", "depth", "block"),
    [
        *((format, 75, 32) for format in GRIDS),
        ("w4a8", 300, 128),
        pytest.param("w4a8", 3, 16, marks=pytest.mark.slow),
        pytest.param("w4", 100, 24, marks=pytest.mark.slow),
        pytest.param("w8a16", 1100, 32, marks=pytest.mark.slow),
    ],
)
def test_sums_are_exact_for_any_number_of_rows(cpu, format, depth, block):
    layer = dense(format, depth, block=block)
    multiply = multiplier(layer, cpu)
    for rows in ROWS:
        x = random_tensor((rows, depth), layer.input_grid)
        np.testing.assert_array_equal(multiply(x), product(layer, x))


@pytest.mark.parametrize(("format", "zero_point"), [("w8a8", 0), ("w8a8", 255), ("w4a8", 128)])
def test_the_largest_products_do_not_saturate(cpu, format, zero_point):
    layer = dense(format, 128, 2, block=64, input_grid=grid(1.0, zero_point))
    layer.weights[0], layer.weights[1] = (-8, 7) if layer.blocks else (-128, 127)
    x = np.uint8([0, 255, 31, 32, 63, 64, 127, 191, 223]).repeat(128).reshape(-1, 128)
    multiply = multiplier(layer, cpu)
    np.testing.assert_array_equal(multiply(x), product(layer, x))
    np.testing.assert_array_equal(multiply(x[1:2]), product(layer, x[1:2]))


def test_rows_that_are_never_negative_are_rounded_to_all_levels(cpu):
    layer = dense("w8a8", input_grid=grid(1 / 255, 0), least_peak=1e-9)
    levels = np.random.default_rng(1).normal(0, 80, (7, 75)).round().clip(0, 255)
    levels[:, 3] = 255
    got = multiplier(layer, cpu)(levels.astype(np.float32))
    np.testing.assert_allclose(got, levels @ restored(layer).T, 1e-5, 1e-3)


@pytest.mark.parametrize("format", ["w8a8", "w4a8"])
def test_each_row_is_rounded_by_its_own_peak(cpu, format):
    layer = dense(format, input_grid=grid(1 / 127, 128), least_peak=1e-9)
    levels = np.random.default_rng(1).normal(0, 20, (11, 75)).round().clip(-126, 126)
    levels[range(11), range(64, 75)] = -127
    steps = np.append(0, 10.0 ** np.arange(-5, 5))[:, None]
    x = ((levels + 0.4 * (np.abs(levels) < 100)) * steps).astype(np.float32)
    got = multiplier(layer, cpu)(x)
    assert not np.abs(got[0]).max() > 1e-9
    np.testing.assert_allclose(got[1:] / steps[1:], levels[1:] @ restored(layer).T, 1e-5, 1e-3)


def test_scales_that_need_all_of_float32_keep_it(cpu):
    layer = dense("w4a8")
    layer = replace(layer, blocks=Blocks(32, layer.blocks.scales * np.float32(1.001)))
    x = random_tensor((7, 75), layer.input_grid)
    np.testing.assert_allclose(multiplier(layer, cpu)(x), product(layer, x), atol=0.05)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("format", "bits"), [("w8a8", 8), ("w8", 8), ("w4a8", 4.5), ("w4", 4.5)])
def test_weights_stay_small(name, format, bits):
    layer = dense(format, 4096, 64)
    stored = sum(each.nbytes for each in build_kernel(layer, find_cpu(name)).constants)
    assert 8 * stored / layer.weights.size == pytest.approx(bits, abs=0.1)


@pytest.mark.parametrize("format", ["w8", "w4"])
def test_a_table_gives_the_rows_of_the_layer_that_it_is_tied_to(cpu, format):
    layer, indices = dense(format, 73), np.array([36, 0, 17, 17, 99, -1])
    scales = layer.blocks or layer.weight_scales
    table = build_table(
        layer.weights[:, :, 0, 0], scales, free_axis("n"), "int64", FLOAT_DOTS[cpu.name]
    )
    got = compiled(table, cpu)(indices, (6, 73))
    np.testing.assert_array_equal(got, restored(layer)[indices.clip(0, 36)])
    tied = build_kernel(replace(layer, input_grid=GRIDS["w4a8"]), cpu)
    assert any(np.array_equal(table.constants[0], each) for each in tied.constants)
