"""Running a compiler's models on any input shapes, though a build may take only one set."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from calib.backends.axes import Shapes
from calib.errors import BackendError
from calib.interface.base import Program, Runner

Machine = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
# Takes a program at the shapes to test, and the file that records a passed check. Gives the
# checker.
Checking = Callable[[Program, Path | None], AbstractContextManager[Callable[[Machine], None]]]

# Each build holds its own packed weights, so the least recently used one makes room.
_KEPT_BUILDS = 16


class ShapeError(BackendError):
    """A build does not take inputs of these shapes."""


class PerShapeRunner(Runner):
    """Builds for the opt shapes at once, and for any others on their first use."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.inputs)
        self._program = program
        self._machines: dict[Shapes, Machine] = {}
        self._lock = threading.Lock()
        self._closed = False
        # Checks the later builds. `open_checked` sets it, once the first has passed.
        self.checking: Checking = lambda program, mark: nullcontext(lambda machine: None)
        self._usual = tuple(tuple(program.shapes[spec.name].opt) for spec in self.inputs)
        self._start()

    @abstractmethod
    def _build(self, program: Program) -> Machine:
        """Compile the program for its opt shapes."""

    def _check_mark(self, program: Program) -> Path | None:
        return None

    def _start(self) -> None:
        self._machine(self._usual)

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            if self._closed:
                raise BackendError("This runner is closed.")
            return self._compute(inputs, tuple(array.shape for array in inputs))

    def _compute(self, inputs: list[np.ndarray], shapes: Shapes) -> list[np.ndarray]:
        return self._machine(shapes)(inputs)

    def close(self) -> None:
        self._closed = True
        self._machines.clear()

    def _machine(self, shapes: Shapes) -> Machine:
        machine = self._machines.pop(shapes, None)
        if machine is None:
            program = self._program.at(shapes)
            with self.checking(program, self._check_mark(program)) as check:
                machine = self._build(program)
                check(machine)
        self._machines[shapes] = machine
        if len(self._machines) > _KEPT_BUILDS:
            del self._machines[next(iter(self._machines))]
        return machine
