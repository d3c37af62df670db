"""`build_kernel` against NumPy, bit for bit."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from scipy.special import expit, ndtr

from calib.backends.tvm.cpu import NAMES, find_cpu
from calib.backends.tvm.kernels import build_kernel
from calib.backends.tvm.kernels.variants import variants
from tests.backends.tvm.kernels.reference import WORDS, assert_exact, grid, random_layer, run

SAME = (1, 1, 1, 1)
SLOW = pytest.mark.slow
FINE = replace(WORDS, scale=2**-13)


def case(name, shape, outputs, size=(1, 1), marks=(), **fields):
    return pytest.param(shape, outputs, size, fields, id=name, marks=marks)


SHAPES = [
    case("first-layer", (1, 23, 21, 3), 33, (7, 7), strides=(2, 2), pads=(3, 3, 3, 3)),
    case("groups", (2, 9, 8, 15), 9, (2, 3), groups=3, dilations=(3, 2), pads=(4, 0, 1, 2)),
    case("depthwise", (2, 9, 19, 21), 21, (3, 3), groups=21, strides=(1, 2), pads=(0, 1, 2, 1)),
    case("ragged-depthwise", (1, 2, 11, 3), 3, groups=3),
    case("tall-depthwise", (1, 33, 17, 83), 83, (5, 5), groups=83, pads=(2, 2, 2, 2), marks=SLOW),
    case("long-depthwise", (2, 1, 90, 9), 9, (1, 15), groups=9, strides=(1, 3), marks=SLOW),
    case("dense", (1, 1, 197, 70), 130),
    case("deep", (1, 1, 23, 521), 19),
    case("one-pixel", (1, 1, 1, 2048), 1000, marks=SLOW),
    case("one-value", (1, 1, 1, 1), 1, marks=SLOW),
    case("3x3", (2, 13, 11, 37), 35, (3, 3), pads=SAME, marks=SLOW),
    case("strided-1x1", (3, 7, 7, 64), 96, strides=(2, 2), marks=SLOW),
    case("many-tasks", (1, 56, 56, 64), 256, marks=SLOW),
    case("only-padding", (1, 1, 2, 5), 7, pads=(2, 3, 2, 3), marks=SLOW),
    case("multiplier", (1, 6, 6, 4), 12, (3, 3), groups=4, pads=SAME, marks=SLOW),
    case("narrow-depthwise", (1, 9, 9, 3), 3, (5, 2), groups=3, dilations=(2, 3), marks=SLOW),
    case("patches", (1, 32, 48, 3), 40, (16, 16), strides=(16, 16), marks=SLOW),
    case("prefetched", (1, 7, 7, 256), 272, (3, 3), strides=(2, 2), pads=SAME, marks=SLOW),
]


@pytest.mark.parametrize("format", ["w8a8", "w8a16", pytest.param("w8", marks=SLOW), "float"])
@pytest.mark.parametrize(("shape", "outputs", "size", "fields"), SHAPES)
def test_sums_are_exact(cpu, shape, outputs, size, fields, format):
    layer = random_layer(shape, outputs, size, format=format, **fields)
    assert_exact(build_kernel(layer, cpu), cpu, layer)


@pytest.mark.parametrize(
    ("shape", "outputs", "size", "fields"),
    [
        case("3x3", (1, 9, 7, 17), 37, (3, 3), pads=SAME, marks=SLOW),
        case("small-groups", (2, 5, 37, 30), 12, (3, 2), groups=6, pads=(1, 3, 0, 2)),
        case("slabs", (1, 5, 4, 99), 57, (2, 3), groups=3, dilations=(1, 2), pads=SAME, marks=SLOW),
        case("long", (1, 1, 701, 1), 9, (1, 10), strides=(1, 5), marks=SLOW),
        case("depthwise", (1, 30, 31, 19), 19, (3, 3), groups=19, strides=(2, 1), marks=SLOW),
    ],
)
def test_every_variant_is_exact(cpu, shape, outputs, size, fields):
    grids = {"input_grid": grid(1.0, 7), "output_grid": grid(300.0, 99)}
    layer = random_layer(shape, outputs, size, **grids, **fields)
    kernels = list(filter(None, (variant.build() for variant in variants(layer, cpu))))
    assert len(kernels) > 1
    for kernel in kernels:
        assert_exact(kernel, cpu, layer)


def test_a_deep_pointwise_layer_of_signed_inputs_gets_the_dense_kernel(avx2):
    fields = {"output_grid": grid(300.0, 99), "has_residual": True, "residual_grid": grid(9.0, 5)}
    layer = random_layer((2, 7, 5, 259), 301, **fields)
    assert variants(layer, avx2)[0].name == "dense"
    assert_exact(build_kernel(layer, avx2), avx2, layer)


def fused_layer(seed=0, shape=(1, 2, 3, 24), size=(1, 1), **fields):
    rng = np.random.default_rng(seed)
    defaults = {
        "input_grid": grid(rng.uniform(0.01, 0.02), 100 + seed),
        "weight_scales": rng.uniform(0.01, 0.02, 37).astype(np.float32),
        "bias": rng.normal(size=37).astype(np.float32),
        "has_residual": True,
        "residual_grid": grid(rng.uniform(0.01, 0.02), 31 + seed),
        "clamp": (-1.3 - seed, 6.0),
        "output_grid": grid(rng.uniform(0.02, 0.03), 90 + seed),
    }
    return random_layer(shape, 37, size, seed=seed, **{**defaults, **fields})


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({}, id="uint8"),
        pytest.param({"residual_grid": None, "output_grid": None}, id="float-output"),
        pytest.param(
            dict.fromkeys(("input_grid", "residual_grid", "output_grid"), FINE), id="int16"
        ),
        pytest.param({"input_grid": None}, id="w8"),
        pytest.param(
            {"input_grid": None, "format": "float", "weight_scales": None}, id="float", marks=SLOW
        ),
        pytest.param({"shape": (1, 12, 12, 37), "size": (3, 3)}, id="3x3", marks=SLOW),
        pytest.param({"shape": (1, 5, 5, 37), "size": (3, 3), "groups": 37}, id="dw", marks=SLOW),
    ],
)
def test_the_fused_operators_are_exact(cpu, fields):
    layer = fused_layer(**fields)
    assert_exact(build_kernel(layer, cpu), cpu, layer)


def test_halves_round_to_even_before_the_zero_point_is_added(cpu):
    bias = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 1e30, -1e30], np.float32)
    layer = random_layer((1, 1, 1, 4), 7, bias=bias, output_grid=grid(1.0, 11))
    zeros = np.full(layer.input_shape, layer.input_grid.zero_point, np.uint8)
    output = run(build_kernel(layer, cpu), cpu, layer, zeros)
    assert (output.ravel().astype(int) - 11).tolist() == [0, 2, 2, 0, -2, 244, -11]


def test_the_largest_products_do_not_saturate(cpu):
    weights = np.repeat(np.array([127, -128], np.int8), 64).reshape(2, 64, 1, 1)
    layer = replace(random_layer((1, 1, 2, 64), 2), weights=weights, input_grid=grid(1.0, 0))
    output = run(build_kernel(layer, cpu), cpu, layer, np.full(layer.input_shape, 255, np.uint8))
    assert output.ravel().tolist() == [64 * 255 * 127, 64 * 255 * -128] * 2


@pytest.mark.parametrize(
    ("shape", "size", "groups"),
    [
        pytest.param((1, 1, 3, 512), (1, 1), 1, id="least-depth"),
        pytest.param((1, 1, 3, 4099), (1, 1), 1, id="deep", marks=SLOW),
        pytest.param((1, 32, 16, 2), (32, 16), 2, id="depthwise", marks=SLOW),
    ],
)
def test_the_largest_16_bit_products_do_not_overflow(cpu, shape, size, groups):
    layer = random_layer(shape, 2, size, format="w8a16", groups=groups)
    layer.weights[0], layer.weights[1] = -128, 127
    assert_exact(build_kernel(layer, cpu), cpu, layer, np.full(shape, -32768, np.int16))


@pytest.mark.parametrize(
    ("name", "gate"),
    [("gelu", ndtr), ("silu", expit), ("hard_swish", lambda x: (x / 6 + 0.5).clip(0, 1))],
)
def test_activations_are_accurate_everywhere(cpu, name, gate):
    x = np.append(np.linspace(-30, 30, 6001), [-1e30, -200, 200, 1e30]).astype(np.float32)
    layer = random_layer((1, 1, x.size, 1), 3, format="float", activation=name)
    layer.weights[:] = 1
    output = run(build_kernel(layer, cpu), cpu, layer, x.reshape(layer.input_shape))
    np.testing.assert_allclose(output[0, 0, :, 2], x * gate(x.astype(float)), 2e-6, 3e-6)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("format", ["w8a16", "w8"])
def test_weights_take_one_byte_each(name, format):
    layer = random_layer((1, 1, 9, 256), 64, format=format)
    constants = build_kernel(layer, find_cpu(name)).constants
    assert max(each.nbytes for each in constants) == layer.weights.size


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [(1, 1), (3, 3)])
def test_layers_of_one_shape_share_their_code(name, size):
    layers = (fused_layer(seed, (1, 14, 14, 64), size) for seed in (0, 1))
    first, second = (build_kernel(layer, find_cpu(name)) for layer in layers)
    tvm.ir.assert_structural_equal(first.function, second.function)
