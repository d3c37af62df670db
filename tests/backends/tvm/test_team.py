"""A library's own way of handing loops to TVM's threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from tvm import relax

from calib.backends.tvm import compiler, library
from calib.backends.tvm.cpu import find_cpu
from calib.backends.tvm.kernels.program import Program, load
from calib.backends.tvm.passes.groups import LAYER
from calib.backends.tvm_threads import use_threads

TASKS, KERNELS = 1001, 20


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A library that adds one to its input, again and again, and refuses a negative element."""
    program, cpu, folder = Program(), find_cpu(), tmp_path_factory.mktemp("team")
    x, y = (program.parameter(name, [TASKS], "int32") for name in "xy")
    with program.threads(TASKS) as share, share as task:
        program.require(load(x, task) >= 0, "a negative element")
        program.store(y, task, load(x, task) + 1)
    builder, value = relax.BlockBuilder(), relax.Var("x", relax.TensorType([TASKS], "int32"))
    with builder.function("main", [value]):
        step = builder.add_func(program.finish().function.with_attr(LAYER, "test"), "step")
        for _ in range(KERNELS):
            value = builder.emit(relax.call_tir(step, [value], value.ty))
        builder.emit_func_output(value)
    executable = compiler._build(
        compiler._for_the_vm(builder.get(), cpu, [library._wrap_main]), cpu
    )
    runtime = library._compile_runtime(folder, cpu, library.find_linker(cpu))
    executable.export_library(str(folder / "model.so"), addons=[runtime])
    return str(folder / "model.so")


def run(path, x, threads=2):
    use_threads(threads)
    vm = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())
    return vm["main"](tvm.runtime.tensor(x)).numpy()


def test_callers_that_load_and_run_one_library_at_once_get_their_own_results(path):
    inputs = [np.arange(TASKS, dtype=np.int32) * n for n in range(12)]
    with ThreadPoolExecutor(3) as callers:
        outputs = list(callers.map(run, [path] * 12, inputs, [1, 2, 2] * 4))
    np.testing.assert_array_equal(outputs, np.add(inputs, KERNELS))


@pytest.mark.parametrize("place", [0, TASKS // 2 + 1])
def test_an_error_in_any_share_reaches_the_caller_and_the_next_call_works(path, place):
    x = np.zeros(TASKS, np.int32)
    with pytest.raises(ValueError, match="a negative element"):
        run(path, x - (np.arange(TASKS) == place))
    np.testing.assert_array_equal(run(path, x), x + KERNELS)


RUN = f"""if True:
    import sys
    sys.modules["torch"] = None  # It takes seconds to import.
    import numpy, tvm
    from tvm.runtime.vm import VirtualMachine
    vm = VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())
    x = numpy.arange({TASKS}, dtype="int32")
    assert (vm["main"](tvm.runtime.tensor(x)).numpy() == x + {KERNELS}).all()"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"TVM_NUM_THREADS": "1"},
        {"TVM_NUM_THREADS": "7"},
        {"TVM_NUM_THREADS": "2", "TVM_EXCLUDE_WORKER0": "0"},
        {"TVM_NUM_THREADS": "2", "TVM_THREAD_POOL_SPIN_COUNT": "0"},
    ],
    ids=["one", "more than the cores", "the caller left out", "sleeping workers"],
)
def test_tvms_own_settings_hold(path, settings):
    command = [sys.executable, "-c", RUN, path]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=120)
