"""Functions that are compiled side by side, without TVM's checks of their arguments."""

import threading

import numpy as np
import pytest
import tvm
import tvm_ffi

from calib.backends.tvm import TvmBackend
from calib.backends.tvm.cpu import find_cpu
from calib.backends.tvm.kernels.program import Program, as_expr
from calib.backends.tvm.machine_code import Compilers
from calib.backends.tvm.passes.groups import LAYER
from calib.errors import BackendError


def writing(number):
    program = Program()
    program.store(program.parameter("y", [1], "int32"), 0, as_expr(number))
    return program.finish().function.with_attr(LAYER, "test")


@pytest.mark.parametrize(("last", "compilations"), [(1, 1), (2, 2)])
def test_a_kernel_is_compiled_again_only_if_a_pass_changed_it(last, compilations):
    built = []
    compilers = Compilers(find_cpu(), lambda code, name: built.append(name) or code)
    with compilers.running():
        compilers._start("kernel", writing(1))
        compilers.take_functions(tvm.IRModule({"kernel": writing(last).with_attr("noted", 1)}))
        [code] = compilers.results()
    code["kernel"](y := tvm.runtime.empty([1], "int32"))
    assert (y.numpy()[0], len(built)) == (last, compilations)


@pytest.mark.parametrize("cache", ["", "cache"], ids=["in memory", "as a library"])
def test_a_failure_in_a_compiler_thread_is_reported_and_leaves_none_running(
    quantized, monkeypatch, tmp_path, cache
):
    def fail(*arguments):
        raise RuntimeError("no such instruction")

    monkeypatch.setenv("CALIB_CACHE_DIR", cache and str(tmp_path / cache))
    monkeypatch.setattr(Compilers, "_compile", fail)
    with pytest.raises(BackendError, match="TVM cannot compile the model: no such instruction"):
        quantized.check(quantized.linear(quantized.grid(quantized.input(4, 6)), 6, 3))
    assert not [each for each in threading.enumerate() if each.name.startswith("calib-compiler")]


def test_a_library_still_checks_its_inputs(quantized, tmp_path):
    y = quantized.linear(quantized.grid(quantized.input(4, 6)), 6, 3)
    TvmBackend().save(quantized.program(y), tmp_path / "model.so")
    vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())
    wrong = {
        "float32": tvm.runtime.tensor(np.zeros((4, 6), np.uint8)),
        "takes only": tvm.runtime.tensor(np.zeros((4, 5), np.float32)),
        "compact": tvm_ffi.from_dlpack(np.zeros((4, 12), np.float32)[:, ::2]),
    }
    for message, x in wrong.items():
        with pytest.raises((TypeError, ValueError), match=message):
            vm["main"](x)


@pytest.mark.parametrize("cache", ["", "cache"], ids=["in memory", "as a library"])
def test_a_large_input_may_lie_at_any_address(floating, monkeypatch, tmp_path, cache):
    monkeypatch.setenv("CALIB_CACHE_DIR", cache and str(tmp_path / cache))
    x = floating.input(256, 128)
    program = floating.program(floating("Relu", x), floating.linear(x, 128, 16), x)
    [given], expected = floating.feeds.values(), floating.expected()
    memory = np.empty(given.size + 32, np.float32)
    with TvmBackend().open(program, threads=2) as run:
        for offset in (0, 4, 16, 32, 48):
            start = (offset - memory.ctypes.data) % 64 // 4
            moved = memory[start : start + given.size].reshape(given.shape)
            moved[:] = given
            outputs = run([moved])
            memory[:] = 0  # No output is a view of it.
            floating.assert_close(outputs, expected)
