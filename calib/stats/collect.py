"""One pass of the data through the float model."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import onnx_ir as ir

from calib.cpus import usable_cpus
from calib.data import Recording
from calib.graph import Model
from calib.graph.editing import made_by, name_of, operator
from calib.graph.rules import clamp_bounds
from calib.graph.session import LARGE_MODEL, Session
from calib.graph.storage import weight_bytes
from calib.stats.batches import measure_batches
from calib.stats.pace import find_pace, most_lanes
from calib.stats.padding import Padding, find_padding
from calib.stats.runs import BYTES_PER_RUN
from calib.stats.tensor import TensorStatistics

_ARITHMETIC = {"Add", "Div", "Erf", "Gelu", "Mul", "Pow", "Sigmoid", "Sub", "Tanh"}
_HEEDLESS_OF_NAN = {"IsInf", "IsNaN", "Shape", "Size"}


def collect(
    model: Model,
    recording: Recording,
    padding: Padding | None = None,
    only: Sequence[str] | None = None,
    most_bytes: int = BYTES_PER_RUN,
) -> dict[str, TensorStatistics]:
    """Statistics of every float tensor, or `only` of some in their order, a batch at a time."""
    return merged(collect_batches(model, recording, padding, only, most_bytes, together=True))


def merged(parts: Iterable[Mapping[str, TensorStatistics]]) -> dict[str, TensorStatistics]:
    """The statistics of these batches, or runs of batches, together."""
    totals: dict[str, TensorStatistics] = {}
    for part in parts:
        for name, statistics in part.items():
            totals.setdefault(name, TensorStatistics()).merge(statistics)
    return totals


def collect_batches(
    model: Model,
    recording: Recording,
    padding: Padding | None = None,
    only: Sequence[str] | None = None,
    most_bytes: int = BYTES_PER_RUN,
    together: bool = False,
) -> Iterator[dict[str, TensorStatistics]]:
    """Statistics of every float tensor, without padded tokens: by batch, or of all `together`."""
    graph, specs = model.onnx.graph, model.inputs
    activations, rectified = _activations(graph), _rectified(graph)
    sources = {name: source for name, (source, _) in rectified.items()}
    outputs, decisive = [x.name for x in model.outputs], _decisive(graph, sources)
    # Logits may outweigh all these tensors, so the last is checked for NaN instead.
    if only is not None:
        wanted = {*only, *(sources[name] for name in only if name in sources)}
        activations = [name for name in activations if name in wanted]
        outputs, decisive = [], {sources.get(only[-1], only[-1])}
    names = [name for name in activations if name not in rectified]
    names = list(dict.fromkeys([*names, *outputs]))
    # A few tensors do not tell how much memory another run would take.
    lanes = most_lanes(specs, recording) if only is None else 1
    with ExitStack() as resources:

        def opened(lanes: int) -> Session:
            resources.close()
            threads = usable_cpus() - lanes + 1 if lanes > 1 else None
            return resources.enter_context(Session(model.onnx, names, threads=threads))

        def run(inputs: list[np.ndarray]) -> dict[str, np.ndarray]:
            return _floats(names, session(inputs))

        session = opened(lanes)
        padding = padding or find_padding(model, recording, names, session)
        # Sentences are pooled before they are sampled, so splitting their batch would move ranges.
        least = most_bytes if padding.layouts else _worth_a_run(model)
        pace = find_pace(run, specs, recording, most_bytes, lanes, least)
        if pace.lanes < lanes:
            session = opened(pace.lanes)
        for measured in measure_batches(
            run,
            specs,
            recording,
            incidental=_incidental(graph) if only is None else set(names),
            may_hold_nan=set(names) - decisive,
            makers={name_of(v): node for node in graph for v in node.outputs},
            padding=padding,
            pace=pace,
            together=together,
        ):
            for name, (source, ceiling) in rectified.items():
                if source in measured:
                    measured[name] = measured[source].rectified(ceiling)
            yield {name: measured[name] for name in activations if name in measured}


def _worth_a_run(model: Model) -> int:
    """The bytes of tensors that pay for reading the weights, and in a large model packing them."""
    size = weight_bytes(model.onnx)
    return 4 * size if size >= LARGE_MODEL else size


def _rectified(graph: ir.Graph) -> dict[str, tuple[str, float]]:
    """The results of Relu and ReLU6, whose statistics follow from an input and an upper bound."""
    found = {}
    for node in graph:
        if not (source := next(iter(node.inputs), None)) or source.is_initializer():
            continue
        low, high = clamp_bounds(node) or (math.nan, math.nan)
        # Elsewhere, a Clip may be there to make infinities finite.
        if operator(node) == "Relu" or (low == 0 < high and made_by(source, "Conv")):
            found[name_of(node.outputs[0])] = name_of(source), high
    return found


def _activations(graph: ir.Graph) -> list[str]:
    """The tensors that are float, or whose type will only be known once the model runs."""
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    return [
        name_of(value)
        for value in values
        if value.name
        and (value.uses() or value.is_graph_output())
        and (value.dtype is None or value.dtype.is_floating_point())
    ]


def _incidental(graph: ir.Graph) -> set[str]:
    """Tensors that only elementwise float operators read, such as the steps of a GELU."""
    return {
        name_of(value)
        for node in graph
        for value in node.outputs
        if value.uses() and all(operator(each) in _ARITHMETIC for each in value.consumers())
    }


def _decisive(graph: ir.Graph, rectified: Mapping[str, str]) -> set[str]:
    """The tensors in which a NaN is an error: the outputs, and what an ArgMax picks them from.

    Deeper in, the model may replace a NaN, as attention does for a fully masked row.
    """
    found: set[ir.Value] = set()
    waiting = list(graph.outputs)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            is_measured = value.dtype is None or value.dtype.is_floating_point()
            node = value.producer() if value.name in rectified or not is_measured else None
            if node is not None and operator(node) not in _HEEDLESS_OF_NAN:
                waiting += filter(None, node.inputs)
    return set(map(name_of, found))


def _floats(names: list[str], results: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name: result
        for name, result in zip(names, results, strict=True)
        if isinstance(result, np.ndarray) and result.dtype.kind == "f"
    }
