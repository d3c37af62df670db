"""Running a model a few nodes at a time, each time on all the data.

This lets one layer be quantized before the next one's input is computed, with only its weights in
memory. The tensors that later nodes still need wait on disk.
"""

import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import count, repeat
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.errors import DataError
from calib.graph.editing import name_of
from calib.graph.outputs import values_read_by
from calib.graph.probe import is_numpy_tensor
from calib.graph.session import Session


class Column:
    """One tensor's values in each run of the model, in a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._strings: list[np.ndarray] = []  # String tensors cannot be written as raw bytes.
        self.layouts: list[tuple[np.dtype, tuple[int, ...]]] = []

    def append(self, values: np.ndarray) -> None:
        self.layouts.append((values.dtype, values.shape))
        if values.dtype.hasobject:
            self._strings.append(values)
            return
        try:
            with self._path.open("ab") as file:
                file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise DataError(
                f"cannot keep activations in {self._path.parent}: {error}; TMPDIR chooses the disk"
            ) from error

    def __iter__(self) -> Iterator[np.ndarray]:
        if self._strings:
            yield from self._strings
            return
        with self._path.open("rb") as file:
            for dtype, shape in self.layouts:
                yield np.fromfile(file, dtype, int(np.prod(shape))).reshape(shape)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)


class Stages:
    """Two runs of a model side by side: as it is, and as `edit` changes each part of it."""

    def __init__(self, model: ir.Model, edit: Callable[[ir.Graph], None]) -> None:
        self._model, self._edit = model, edit
        self._folder = tempfile.TemporaryDirectory(prefix="calib-", ignore_cleanup_errors=True)
        self._paths = (Path(self._folder.name, str(number)) for number in count())
        self._values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self._reads = {node: values_read_by(node) for node in model.graph}
        self._inputs = {value: Column(next(self._paths)) for value in model.graph.inputs}
        self._held = {value: (column, column) for value, column in self._inputs.items()}
        self._runs = 0

    def __enter__(self) -> "Stages":
        return self

    def __exit__(self, *exception: object) -> None:
        self._folder.cleanup()

    def feed(self, inputs: Sequence[np.ndarray]) -> None:
        """Add one run's inputs, before the first `advance`."""
        for column, values in zip(self._inputs.values(), inputs, strict=True):
            column.append(values)
        self._runs += 1

    def advance(self, tensor: str, to_come: Iterable[str]) -> tuple[Column, Column]:
        """Run both models as far as `tensor`, and return its values in each.

        Only what the tensors `to_come` depend on is kept for later calls.
        """
        wanted, later = self._values[tensor], [self._values[name] for name in to_come]
        given, nodes = self._trace([wanted], self._held)
        made = {x for node in nodes for x in node.outputs if x.type is None or is_numpy_tensor(x)}
        needed = dict.fromkeys(
            [wanted, *self._inputs, *self._trace(later, made.union(self._held))[0]]
        )
        if nodes:
            results = [value for value in needed if value not in self._held]
            exact, edited = (self._run(given, results, side) for side in (0, 1))
            pairs = zip(results, zip(exact, edited, strict=True), strict=True)
            # What turned out to be a sequence is computed again when it is needed.
            self._held |= {value: columns for value, columns in pairs if columns[0].layouts}
        for value in [value for value in self._held if value not in needed]:
            for column in self._held.pop(value):
                column.discard()
        return self._held[wanted]

    def _trace(
        self, values: Iterable[ir.Value], known: Collection[ir.Value]
    ) -> tuple[list[ir.Value], set[ir.Node]]:
        """The known tensors that these come from, and the nodes on the way."""
        sources: dict[ir.Value, None] = {}
        nodes: set[ir.Node] = set()
        waiting = list(values)
        while waiting:
            if (value := waiting.pop()) in known:
                sources[value] = None
            elif (node := value.producer()) is not None and node not in nodes:
                nodes.add(node)
                waiting += self._reads[node]
        return list(sources), nodes

    def _run(self, given: list[ir.Value], results: list[ir.Value], side: int) -> list[Column]:
        sources = [self._held[value][side] for value in given]
        part = ir.convenience.extract(self._model.graph, given, results)
        for value, column in zip(part.inputs, sources, strict=True):
            value.type = ir.TensorType(ir.DataType.from_numpy(column.layouts[0][0]))
            value.shape = None  # The runtime checks those of inputs, and exporters get some wrong.
        if side:
            self._edit(part)
        model = ir.Model(part, ir_version=self._model.ir_version)
        columns = [Column(next(self._paths)) for _ in results]
        with Session(model, list(map(name_of, results)), feed_weights=True) as session:
            for inputs in zip(*sources, strict=True) if sources else repeat((), self._runs):
                for column, values in zip(columns, session(inputs), strict=True):
                    if isinstance(values, np.ndarray):
                        column.append(values)
        return columns
