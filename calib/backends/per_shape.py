"""Running a compiler's models on any input shapes, though each build takes only one set."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from calib.backends.buckets import Buckets, Shapes
from calib.errors import BackendError
from calib.interface.base import Program, Runner
from calib.signature import TensorSpec

Machine = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
Checking = Callable[[Shapes], AbstractContextManager[Callable[[Machine], None]]]

# Each build holds its own packed weights, so the least recently used one makes room.
_KEPT_BUILDS = 16


class PerShapeRunner(Runner):
    """Builds for the usual shapes at once, and for a bucket of others on its first use."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.inputs)
        self._machines: dict[Shapes, Machine] = {}
        self._buckets = Buckets(program)
        self._lock = threading.Lock()
        self._closed = False
        # Set by whoever opens the runner, and has checked its first build, to check the later ones.
        self.checking: Checking = lambda shapes: nullcontext(lambda machine: None)
        self._machine(tuple(tuple(program.shapes[spec.name].opt) for spec in self.inputs))

    @abstractmethod
    def _build(self, inputs: Sequence[TensorSpec]) -> Machine:
        """Compile the model for these inputs, whose shapes are all fixed."""

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple(array.shape for array in inputs)
        with self._lock:
            if self._closed:
                raise BackendError("This runner is closed.")
            if shapes not in self._machines and (
                bucket := self._buckets.find(inputs, self._machines)
            ):
                return bucket.crop(self._machine(bucket.shapes)(bucket.pad(inputs)))
            return self._machine(shapes)(inputs)

    def close(self) -> None:
        self._closed = True
        self._machines.clear()
        self._buckets.close()

    def _machine(self, shapes: Shapes) -> Machine:
        machine = self._machines.pop(shapes, None)
        if machine is None:
            given = zip(self.inputs, shapes, strict=True)
            with self.checking(shapes) as check:
                machine = self._build([replace(spec, shape=shape) for spec, shape in given])
                check(machine)
        self._machines[shapes] = machine
        if len(self._machines) > _KEPT_BUILDS:
            del self._machines[next(iter(self._machines))]
        return machine
