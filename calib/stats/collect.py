"""One pass of the data through the float model."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np
import onnx_ir as ir

from calib import progress
from calib.cpus import usable_cpus
from calib.data import Batch, Recording
from calib.errors import DataError
from calib.graph import Model
from calib.graph.editing import name_of, operator
from calib.graph.session import Session
from calib.signature import TensorSpec
from calib.stats.padding import Padding, find_padding
from calib.stats.reduction import BatchReduction
from calib.stats.runs import BYTES_PER_RUN, Run, runs, samples_per_run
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
    return merged(collect_batches(model, recording, padding, only, most_bytes))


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
) -> Iterator[dict[str, TensorStatistics]]:
    """Statistics of every float tensor, for each batch by itself, without padded tokens."""
    activations = _activations(model.onnx.graph)
    rectified = {
        name_of(node.outputs[0]): name_of(source)
        for node in model.onnx.graph
        if operator(node) == "Relu" and (source := node.inputs[0]) and not source.is_initializer()
    }
    outputs, decisive = [x.name for x in model.outputs], _decisive(model.onnx.graph, rectified)
    # Logits may outweigh all these tensors, so the last is checked for NaN instead.
    if only is not None:
        wanted = {*only, *(rectified[name] for name in only if name in rectified)}
        activations = [name for name in activations if name in wanted]
        outputs, decisive = [], {rectified.get(only[-1], only[-1])}
    names = [name for name in activations if name not in rectified]
    names = list(dict.fromkeys([*names, *outputs]))
    with Session(model.onnx, names) as session:
        for measured in measure_batches(
            lambda inputs: _floats(names, session(inputs)),
            model.inputs,
            recording,
            incidental=_incidental(model.onnx.graph) if only is None else names,
            may_hold_nan=set(names) - decisive,
            makers={name_of(v): node for node in model.onnx.graph for v in node.outputs},
            padding=padding or find_padding(model, recording, names, session),
            most_bytes=most_bytes,
        ):
            for name, before in rectified.items():
                if before in measured:
                    measured[name] = measured[before].rectified()
            yield {name: measured[name] for name in activations if name in measured}


def measure_batches(
    run: Run,
    specs: Sequence[TensorSpec],
    recording: Recording,
    incidental: Collection[str] = (),
    may_hold_nan: Collection[str] = (),
    makers: Mapping[str, ir.Node] | None = None,
    padding: Padding | None = None,
    most_bytes: int = BYTES_PER_RUN,
) -> Iterator[dict[str, TensorStatistics]]:
    """Run each batch, and yield the statistics of the tensors that `run` returns.

    Sequences have rare outliers that matter, so only the `incidental` ones are subsampled.
    """
    most = samples_per_run(run, specs, recording, most_bytes)
    with (
        ThreadPoolExecutor(min(usable_cpus(), 8)) as threads,
        progress.task("Calibrating", recording.num_batches) as task,
    ):
        for number, batch in enumerate(recording, start=1):
            reductions: dict[str, BatchReduction] = {}
            for inputs, weight in runs(batch, specs, most):
                tensors = run(inputs)
                targets = [
                    reductions.setdefault(name, BatchReduction(3 if name in incidental else 4))
                    for name in tensors
                ]
                if padding:
                    _drop_tokens(padding, inputs, tensors, reductions)
                list(threads.map(BatchReduction.add, targets, tensors.values(), repeat(weight)))
                del tensors  # Free them now, so that the next run can reuse their memory.
            with_nan = [name for name, reduction in reductions.items() if reduction.has_nan]
            if any(name not in may_hold_nan for name in with_nan):
                raise _nan_error(with_nan[0], number, (makers or {}).get(with_nan[0]))
            size = batch.samples if recording.batched else 1
            yield {name: reduction.statistics(size) for name, reduction in reductions.items()}
            task.advance()


def _drop_tokens(
    padding: Padding,
    inputs: list[np.ndarray],
    tensors: dict[str, np.ndarray],
    reductions: Mapping[str, BatchReduction],
) -> None:
    """Drop the padded tokens, in place. The rows that fill a fixed batch are left to `runs`."""
    whole = Batch(inputs, None, padding.fixed_batch or 0)
    for name in tensors.keys() & padding.layouts.keys():
        # The model may rely on an infinity to mask the padding, and quantization would remove it.
        reductions[name].has_infinity |= not np.isfinite(tensors[name]).all()
        tensors[name] = padding.drop_from(whole, name, tensors[name])


def _nan_error(tensor: str, batch: int, maker: ir.Node | None) -> DataError:
    origin = f", from {maker.op_type} {maker.name!r}" if maker else ""
    return DataError(
        f"tensor {tensor!r} holds NaN in batch {batch}{origin}; check the data's preprocessing, "
        "and that the float model runs on it"
    )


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
