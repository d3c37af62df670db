"""Running a model many times on inputs that differ in few places, without repeating the rest."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calib.graph.editing import name_of
from calib.graph.outputs import values_read_by
from calib.graph.probe import is_numpy_tensor
from calib.graph.session import LARGE_MODEL, Session
from calib.graph.storage import weight_bytes

_SEGMENTS, _FEWEST_NODES = 8, 16


class _Segment(NamedTuple):
    reads: list[str]
    gives: list[str]
    session: Session


class Segments:
    """A model in consecutive parts. A part runs only if it reads something new."""

    def __init__(self, model: ir.Model, tensors: Sequence[str]) -> None:
        self._inputs, self._tensors = list(map(name_of, model.graph.inputs)), tensors
        self._usual: dict[str, np.ndarray] = {}
        self._segments: list[_Segment] = []
        is_large = weight_bytes(model) >= LARGE_MODEL
        with ExitStack() as resources:
            for given, results in _interfaces(model.graph, tensors):
                graph = ir.convenience.extract(model.graph, given, results)
                for value in graph.inputs:
                    value.shape = None  # The runtime checks these, and exporters get some wrong.
                part, gives = ir.Model(graph, ir_version=model.ir_version), [*map(name_of, results)]
                session = resources.enter_context(Session(part, gives, feed_weights=is_large))
                self._segments.append(_Segment([*map(name_of, given)], gives, session))
            self._resources = resources.pop_all()

    def __enter__(self) -> "Segments":
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def remember(self, inputs: Sequence[np.ndarray]) -> None:
        """Run on the usual inputs. In later calls, any array but these very objects is new."""
        self._usual = {}
        self._usual = self._run(inputs)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self._run(inputs)
        return [values[name] for name in self._tensors]

    def _run(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        values = self._usual | dict(zip(self._inputs, inputs, strict=True))
        for reads, gives, session in self._segments:
            if not self._usual or any(values[name] is not self._usual[name] for name in reads):
                values.update(zip(gives, session([values[name] for name in reads]), strict=True))
        return values


def _interfaces(
    graph: ir.Graph, tensors: Sequence[str]
) -> Iterator[tuple[list[ir.Value], list[ir.Value]]]:
    """What each segment reads, and what it gives to later ones or to the caller."""
    nodes = list(graph)
    reads = [values_read_by(node) for node in nodes]
    last_read = {value: index for index, values in enumerate(reads) for value in values}
    length = max(len(nodes) // _SEGMENTS, _FEWEST_NODES)
    known, start = set(graph.inputs), 0
    for end in range(1, len(nodes) + 1):
        is_last, part = end == len(nodes), nodes[start:end]
        if len(part) < length and not is_last:
            continue
        made = [value for node in part for value in node.outputs]
        passed_on = [value for value in made if last_read.get(value, -1) >= end]
        if not all(map(is_numpy_tensor, passed_on)):  # A sequence, or a tensor of unknown type.
            continue
        constants = graph.initializers.values() if is_last else ()
        wanted = [value for value in (*made, *constants) if value.name in tensors]
        given = dict.fromkeys(x for values in reads[start:end] for x in values if x in known)
        if results := list(dict.fromkeys([*passed_on, *wanted])):
            yield list(given), results
        known.update(passed_on)
        start = end
