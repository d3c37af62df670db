"""Arm's dot-product kernels, cross-compiled and run under qemu-user."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from tvm_ffi import libinfo

from calib.backends.tvm import TvmBackend
from calib.backends.tvm.cpu import find_cpu
from calib.backends.tvm.kernels import build_kernel
from calib.backends.tvm.kernels.instructions import INTEGER_DOTS
from calib.backends.tvm.kernels.integer_attention import Grids, build_integer_attention
from calib.backends.tvm.kernels.matrices import Attention, Layout
from tests.backends.tvm.kernels.reference import compile_kernel, expected, grid, random_tensor
from tests.backends.tvm.kernels.test_dense import dense, product
from tests.backends.tvm.kernels.test_kernels import FINE, SAME, fused_layer

pytestmark = pytest.mark.slow

ARM = find_cpu("arm-dot")
COMPILER = "aarch64-linux-gnu-g++"
TYPE_CODES = {"i": 0, "u": 1, "f": 2}
ELF_MACHINE, AARCH64 = 18, 183


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    path = tmp_path_factory.mktemp("arm") / "harness.o"
    headers = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    source = Path(__file__).with_name("harness.cc")
    subprocess.run([COMPILER, "-c", *headers, source, "-o", path], check=True)
    return path


def emulate(harness, folder, kernel, arrays, instruction="sdot"):
    """Call the kernel on these arrays, and return what it wrote into the last."""
    module = compile_kernel(kernel, ARM)
    assert instruction in module.inspect_source("asm")
    module.write_to_file(str(folder / "kernel.o"))
    # What stays unresolved only reports bad arguments.
    link = [COMPILER, "-static", "-Wl,--unresolved-symbols=ignore-all", harness, "kernel.o"]
    subprocess.run(link, cwd=folder, check=True)

    command = ["qemu-aarch64", "-cpu", "cortex-a76", "./a.out"]
    for index, array in enumerate(arrays):
        array.tofile(folder / str(index))
        shape = ",".join(map(str, array.shape))
        command.append(f"{index}:{TYPE_CODES[array.dtype.kind]}:{8 * array.itemsize}:{shape}")
    subprocess.run(command, cwd=folder, check=True)
    return np.fromfile(folder / str(index), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({}, id="pointwise"),
        pytest.param({"shape": (2, 9, 7, 5), "size": (3, 3), "pads": SAME}, id="3x3"),
        pytest.param({"shape": (1, 9, 12, 4), "size": (3, 3), "strides": (2, 2)}, id="sliding"),
        pytest.param(
            {"shape": (1, 6, 11, 37), "size": (5, 5), "pads": SAME, "groups": 37}, id="dw"
        ),
    ],
)
@pytest.mark.parametrize(
    ("instruction", "grids"),
    [("sdot", {}), ("smlal", {"input_grid": FINE}), ("fmla", {"input_grid": None})],
    ids=["w8a8", "w8a16", "w8"],
)
def test_results_are_exact(harness, tmp_path, fields, instruction, grids):
    layer = fused_layer(**fields, **grids)
    x = random_tensor(layer.input_shape, layer.input_grid)
    residual = random_tensor(layer.output_shape, layer.residual_grid, seed=2)
    kernel = build_kernel(layer, ARM)
    arrays = [x, *kernel.constants, residual, np.zeros(layer.output_shape, np.uint8)]
    got = emulate(harness, tmp_path, kernel, arrays, instruction)
    np.testing.assert_array_equal(got, expected(layer, x, residual))


@pytest.mark.parametrize(
    ("format", "instruction"),
    [("w8a8", "sdot"), ("w4a8", "sdot"), ("w8a16", "smlal"), ("w4", "fmla")],
)
def test_dense_sums_are_exact(harness, tmp_path, format, instruction):
    layer = dense(format, rows=17)  # Two tiles, and a row by itself.
    x, kernel = random_tensor(layer.input_shape, layer.input_grid), build_kernel(layer, ARM)
    arrays = [x, *kernel.constants, np.zeros(layer.output_shape, np.float32)]
    got = emulate(harness, tmp_path, kernel, arrays, instruction)
    np.testing.assert_array_equal(got, product(layer, x))


def test_integer_attention_makes_good_the_shifted_inputs(harness, tmp_path):
    tokens, depth = 11, 12
    rows, columns = Layout(tokens * depth, (depth, 1)), Layout(tokens * depth, (1, depth))
    form = Attention((), tokens, tokens, depth, depth, 1.0, rows, columns, rows, rows, None)
    grids = Grids(grid(0.01, 100), grid(0.01, 150), grid(0.004, 3), grid(0.02, 90))
    kernel = build_integer_attention(form, grids, INTEGER_DOTS[ARM.name])
    levels = np.random.default_rng(0).integers(0, 256, (3, tokens * depth), np.uint8)
    output = np.zeros(tokens * depth, np.float32)
    got = emulate(harness, tmp_path, kernel, [*kernel.constants, *levels, output])
    q, k, v = levels.reshape(3, tokens, depth) - np.reshape([100, 150, 90], (3, 1, 1))
    weights = np.rint(softmax(q @ k.T * 1e-4, axis=1) / 0.004) * 0.004
    np.testing.assert_allclose(got, (weights @ v * 0.02).ravel(), atol=1e-5)


def test_a_whole_model_cross_compiles(quantized, tmp_path):
    y = quantized.linear(quantized.grid(quantized.input(4, 6)), 6, 3)
    TvmBackend().save(quantized.program(y, target="arm-dot"), tmp_path / "model.so")
    assert (tmp_path / "model.so").read_bytes()[ELF_MACHINE] == AARCH64
