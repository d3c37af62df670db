"""Run a model on the Relax VM, from the cache where it can."""

import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import tvm

from calib.backends.axes import Shapes
from calib.backends.per_shape import PerShapeRunner, ShapeError
from calib.backends.tvm.cache import Cache
from calib.backends.tvm.choices import remember
from calib.backends.tvm.coverage import Coverage
from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.machine import Machine
from calib.backends.tvm.profile.table import Profile
from calib.cpus import physical_cores, usable_cpus
from calib.data.conform import conform_inputs
from calib.errors import BackendError, BackendUnavailableError, CalibWarning, check_count
from calib.files import data_file
from calib.interface.base import Program, Runner

_SMALL_GRAPH = 2**22  # Below this size, a second copy of the weights costs less than recompiling.


class LibraryRunner(Runner):
    """Runs a saved library."""

    def __init__(self, path: Path, program: Program) -> None:
        super().__init__(program.inputs)
        # TVM tells a file's format by its name, and the system never loads one name twice.
        with tempfile.TemporaryDirectory(prefix="calib-") as folder:
            try:
                library = tvm.runtime.load_module(shutil.copy(path, f"{folder}/model.so"))
            except (OSError, RuntimeError) as error:
                is_forbidden = "failed to map segment" in str(error)  # A mount with `noexec`.
                kind = BackendUnavailableError if is_forbidden else BackendError
                raise kind(f"TVM cannot load the library: {error}") from error
        self._machine = Machine(library, None, lends=not Coverage.first(program).is_specialised)

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self._machine(inputs)

    def close(self) -> None:
        vars(self).pop("_machine", None)


class TvmRunner(PerShapeRunner):
    """Builds symbolic code on meeting a non-opt shape, or if that fails, code for each shape."""

    def __init__(self, program: Program, cpu: Cpu, threads: int | None) -> None:
        self._cpu, self._threads = cpu, threads
        self._untried = Coverage.choices(program)
        self._general: tuple[Coverage, Machine] | None = None
        self._is_checked = False  # Whether the symbolic build has passed, at a non-opt shape.
        super().__init__(program)

    def profile(self, inputs: Sequence[np.ndarray], runs: int = 20) -> Profile:
        """Each kernel's name, median milliseconds and roofline, in the order that they run."""
        from calib.backends.tvm.profile.measure import profile_kernels

        check_count("runs", runs)
        with self._serving(inputs) as (arrays, _, machine):
            return profile_kernels(machine, arrays, runs, self._cpu, self._pool_size)

    def tune(self, inputs: Sequence[np.ndarray], runs: int = 20) -> float:
        """Time other kernels for each convolution on these inputs, and switch to the fastest.

        The cache keeps the choices for later calls of `open` and `save`. It returns how many times
        as fast a run has become.
        """
        from calib.backends.tvm.tuning import Tuner

        check_count("runs", runs)
        with self._serving(inputs) as (arrays, coverage, current):
            build = partial(self._load, coverage)
            found = Tuner(current, build, arrays, self._cpu, self._pool_size, runs).search()
            if found is None:
                return 1.0
            cpu, machine, gain = found
            with self.checking(self._program.at([x.shape for x in arrays]), None) as check:
                check(machine)
            self._cpu = cpu
            self._machines |= {key: machine for key, x in self._machines.items() if x is current}
            if self._general and self._general[0] == coverage:
                self._general = coverage, machine
        if not remember(cpu, self._program.graph):
            message = "there is no cache to keep the tuning in, so only this runner has it"
            warnings.warn(message, CalibWarning, stacklevel=2)
        return gain

    def close(self) -> None:
        super().close()
        self._general, self._untried = None, []

    @property
    def _pool_size(self) -> int:
        return min(self._threads or physical_cores(), usable_cpus())

    @contextmanager
    def _serving(
        self, inputs: Sequence[np.ndarray]
    ) -> Iterator[tuple[list[np.ndarray], Coverage, Machine]]:
        """The inputs as arrays, and the build that runs them, which no other thread may use."""
        self(inputs)  # It builds what these shapes need.
        arrays = conform_inputs(inputs, self.inputs)
        shapes = tuple(array.shape for array in arrays)
        with self._lock:
            if isinstance(machine := self._machines.get(shapes), Machine):
                yield arrays, Coverage.usual(self._program.at(shapes)), machine
            else:
                assert self._general is not None
                yield arrays, *self._general

    def _start(self) -> None:
        if not Coverage.first(self._program).is_specialised:
            self._build_general()
        if self._general is None:
            super()._start()

    def _compute(self, inputs: list[np.ndarray], shapes: Shapes) -> list[np.ndarray]:
        if shapes not in self._machines:
            self._build_general()
            with suppress(ShapeError):
                if self._general is not None:
                    outputs = self._general[1](inputs)
                    if self._is_checked or shapes == self._usual or self._passes(shapes):
                        return outputs
        return super()._compute(inputs, shapes)

    def _build_general(self) -> None:
        files = (self._program.graph, data_file(self._program.graph))
        while self._general is None and self._untried:
            coverage = self._untried.pop(0)
            if sum(file.stat().st_size for file in files if file.exists()) < _SMALL_GRAPH:
                coverage = replace(coverage, is_specialised=False)
            with suppress(BackendError):  # Any other fault will recur in the fixed build.
                self._general = coverage, self._load(coverage, self._cpu)

    def _passes(self, shapes: Shapes) -> bool:
        """Check the symbolic build. If it is right, it replaces the build for the opt shapes."""
        assert self._general is not None
        coverage, machine = self._general
        mark = self._cache(self._cpu).check_mark(coverage, unusual=True)
        try:
            with self.checking(self._program.at(shapes), mark) as check:
                check(machine)
        except BackendError as error:
            message = f"each shape is compiled by itself, since with dynamic axes {error}"
            warnings.warn(message, CalibWarning, stacklevel=5)
            self._general, self._untried = None, []
            return False
        if coverage.is_specialised:
            self._machines[self._usual] = machine
        self._is_checked = True
        return True

    def _check_mark(self, program: Program) -> Path | None:
        return self._cache(self._cpu).check_mark(Coverage.usual(program))

    def _build(self, program: Program) -> Machine:
        return self._load(Coverage.usual(program), self._cpu)

    def _cache(self, cpu: Cpu) -> Cache:
        return Cache(self._program.graph, cpu)

    def _load(self, coverage: Coverage, cpu: Cpu) -> Machine:
        # The compiler takes seconds to import, and a cached model does not need it.
        def write(path: Path) -> None:
            from calib.backends.tvm.library import write_library

            write_library(self._program.graph, coverage, cpu, path)

        executable = self._cache(cpu).library(coverage, write)
        if executable is None:
            from calib.backends.tvm.compiler import compile_model

            executable = compile_model(self._program.graph, coverage, cpu)
        return Machine(executable, self._threads, lends=not coverage.axes.has_usual)
