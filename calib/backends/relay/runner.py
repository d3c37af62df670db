"""Run a model on the graph executor, building it once for each set of input shapes."""

from collections.abc import Callable, Sequence

import numpy as np
from tvm.contrib.graph_executor import GraphModule

from calib.backends.per_shape import Machine, PerShapeRunner
from calib.backends.relay.library import explained
from calib.backends.relay.threads import use_threads
from calib.interface.base import Program
from calib.signature import TensorSpec


class _Executor:
    def __init__(
        self, graph: GraphModule, inputs: Sequence[TensorSpec], threads: int | None
    ) -> None:
        self._graph = graph
        # The build drops an input that no output depends on.
        self._indices = [self._graph.get_input_index(spec.name) for spec in inputs]
        self._threads = threads

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        graph = self._graph
        use_threads(self._threads)
        with explained("run the model"):
            for index, array in zip(self._indices, inputs, strict=True):
                if index >= 0:
                    graph.get_input(index).copyfrom(array)
            graph.run()
            return [graph.get_output(index).numpy() for index in range(graph.get_num_outputs())]


class RelayRunner(PerShapeRunner):
    """A runner whose `load` builds the executor for a program's opt shapes."""

    def __init__(
        self, program: Program, load: Callable[[Program], GraphModule], threads: int | None
    ) -> None:
        self._load, self._threads = load, threads
        super().__init__(program)

    def _build(self, program: Program) -> Machine:
        return _Executor(self._load(program), program.inputs, self._threads)
