"""Arm's dot-product kernels, cross-compiled and run under qemu-user."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from tvm_ffi import libinfo

from calib.backends.tvm import TvmBackend
from calib.backends.tvm.cpu import find_cpu
from calib.backends.tvm.kernels import build_kernel
from tests.backends.tvm.kernels.reference import compile_kernel, expected, random_tensor
from tests.backends.tvm.kernels.test_kernels import SAME, fused_layer

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({}, id="pointwise"),
        pytest.param({"shape": (2, 9, 7, 5), "size": (3, 3), "pads": SAME}, id="3x3"),
        pytest.param(
            {"shape": (1, 6, 11, 37), "size": (5, 5), "pads": SAME, "groups": 37}, id="dw"
        ),
    ],
)
def test_results_are_exact(harness, tmp_path, fields):
    layer, cpu = fused_layer(**fields), find_cpu("arm-dot")
    kernel = build_kernel(layer, cpu)
    module = compile_kernel(kernel, cpu)
    assert "sdot" in module.inspect_source("asm")
    module.write_to_file(str(tmp_path / "kernel.o"))
    # What stays unresolved only reports bad arguments.
    link = [COMPILER, "-static", "-Wl,--unresolved-symbols=ignore-all", harness, "kernel.o"]
    subprocess.run(link, cwd=tmp_path, check=True)

    x = random_tensor(layer.input_shape, layer.input_grid)
    residual = random_tensor(layer.output_shape, layer.residual_grid, seed=2)
    arrays = [x, *kernel.constants, residual, np.zeros(layer.output_shape, np.uint8)]
    command = ["qemu-aarch64", "-cpu", "cortex-a76", "./a.out"]
    for index, array in enumerate(arrays):
        array.tofile(tmp_path / str(index))
        shape = ",".join(map(str, array.shape))
        command.append(f"{index}:{TYPE_CODES[array.dtype.kind]}:{8 * array.itemsize}:{shape}")
    subprocess.run(command, cwd=tmp_path, check=True)
    got = np.fromfile(tmp_path / str(len(arrays) - 1), np.uint8).reshape(layer.output_shape)
    np.testing.assert_array_equal(got, expected(layer, x, residual))


def test_a_whole_model_cross_compiles(quantized, tmp_path):
    y = quantized.linear(quantized.grid(quantized.input(4, 6)), 6, 3)
    TvmBackend().save(quantized.program(y, target="arm-dot"), tmp_path / "model.so")
    assert (tmp_path / "model.so").read_bytes()[ELF_MACHINE] == AARCH64
