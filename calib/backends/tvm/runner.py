"""Run a model on the Relax VM, from the cache where it can."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine

from calib.backends.per_shape import PerShapeRunner
from calib.backends.tvm.cache import Cache
from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm_threads import use_threads
from calib.data.conform import conform_inputs
from calib.errors import BackendError, BackendUnavailableError
from calib.interface.base import Program, Runner
from calib.signature import TensorSpec


class Machine:
    """A VM for one set of shapes, with input buffers that have the alignment TVM needs."""

    def __init__(self, executable: Any, inputs: Sequence[TensorSpec], threads: int | None) -> None:
        self.vm = VirtualMachine(executable, tvm.cpu())
        self._main = self.vm["main"]
        self._buffers = [tvm.runtime.empty(spec.shape, spec.dtype.name) for spec in inputs]
        self._threads = threads

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        use_threads(self._threads)
        try:
            for buffer, array in zip(self._buffers, inputs, strict=True):
                buffer.copyfrom(array)
            return [output.numpy() for output in self._main(*self._buffers)]
        except (RuntimeError, ValueError) as error:
            raise BackendError(f"TVM cannot run the model: {error}") from error


class LibraryRunner(Runner):
    """Runs a saved library, on the shapes that it was built for."""

    def __init__(self, path: Path, inputs: Sequence[TensorSpec]) -> None:
        super().__init__(inputs)
        # TVM tells a file's format by its name, and the system never loads one name twice.
        with tempfile.TemporaryDirectory(prefix="calib-") as folder:
            try:
                library = tvm.runtime.load_module(shutil.copy(path, f"{folder}/model.so"))
            except (OSError, RuntimeError) as error:
                is_forbidden = "failed to map segment" in str(error)  # A mount with `noexec`.
                kind = BackendUnavailableError if is_forbidden else BackendError
                raise kind(f"TVM cannot load the library: {error}") from error
        self._machine = Machine(library, inputs, threads=None)

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self._machine(inputs)

    def close(self) -> None:
        vars(self).pop("_machine", None)


class TvmRunner(PerShapeRunner):
    def __init__(self, program: Program, cpu: Cpu, threads: int | None) -> None:
        self._program, self._cpu, self._threads = program, cpu, threads
        self._cache = Cache(program.graph, cpu)
        super().__init__(program)

    def profile(self, inputs: Sequence[np.ndarray], runs: int = 20) -> list[tuple[str, float]]:
        """Each kernel's name and median milliseconds, in the order that they run."""
        from calib.backends.tvm.compiler import relax_module
        from calib.backends.tvm.profile import profile_kernels

        arrays = conform_inputs(inputs, self.inputs)
        specs = [replace(spec, shape=x.shape) for spec, x in zip(self.inputs, arrays, strict=True)]
        module = relax_module(self._program.graph, specs, self._cpu)
        machine = self._build(specs)  # One of its own, since watching a VM slows it for good.
        return profile_kernels(module, machine.vm, lambda: machine(arrays), runs)

    def _build(self, inputs: Sequence[TensorSpec]) -> Machine:
        # The compiler takes seconds to import, and a cached model does not need it.
        def write(path: Path) -> None:
            from calib.backends.tvm.library import write_library

            write_library(self._program.graph, inputs, self._cpu, path)

        executable = self._cache.library(inputs, write)
        if executable is None:
            from calib.backends.tvm.compiler import compile_model

            executable = compile_model(self._program.graph, inputs, self._cpu)
        return Machine(executable, inputs, self._threads)
