"""Running a model, or part of one, on synthetic inputs when no data is at hand."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from calib.errors import ModelError
from calib.graph.editing import name_of, operator, prune
from calib.graph.rules import varying_values
from calib.graph.session import Session

Arrays = Mapping[str, np.ndarray]

_MOST_INPUT_VALUES = 2**24
_MOST_TURNS = 10_000  # Loop iterations.
_SMALL_MODEL = 2**22  # In weights.
_LARGE_WEIGHT = 2**12  # In values.


def made_up_inputs(model: ir.Model) -> Iterator[Arrays]:
    """Seeded inputs, then larger ones for a model that refuses those. Integers are all 1."""
    if not _is_harmless_on_noise(model.graph):
        return
    weights = (value.const_value for value in model.graph.initializers.values())
    is_small = sum(tensor.size for tensor in weights if tensor is not None) <= _SMALL_MODEL
    for batch, length in ((2 if is_small else 1, 32), (1, 224)):
        shapes = _shapes(model.graph.inputs, batch, length)
        if sum(map(math.prod, shapes)) <= _MOST_INPUT_VALUES:
            random = np.random.RandomState(0)  # Unlike a Generator, the same in every NumPy.
            yield {
                name_of(value): _values(value.dtype or ir.DataType.FLOAT, shape, random)
                for value, shape in zip(model.graph.inputs, shapes, strict=True)
            }


def run_part(
    model: ir.Model, wanted: Sequence[str], given: Arrays | None, cuts: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """The wanted tensors, from only the nodes that they need. With no `given`, it only loads.

    A node that reads one of the `cuts` gets it from `given`, and not from the node before it.
    """
    part = model.clone()
    graph = part.graph
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    graph.outputs.clear()
    sources = {value: name_of(value) for value in graph.inputs}
    for name in cuts:
        if not values[name].is_graph_input():
            stand_in = ir.Value(name=f"{name}:given", type=values[name].type)
            values[name].replace_all_uses_with(stand_in)
            sources[stand_in] = name
    graph.outputs.extend(values[name] for name in wanted)
    prune(graph)
    read = [value for value in sources if value.uses() or value.is_graph_output()]
    graph.inputs.clear()
    graph.inputs.extend(read)
    weights = _weights_as_inputs(graph)
    with Session(part, wanted, optimise=False) as session:
        if given is None:
            return {}
        results = session([*(given[sources[value]] for value in read), *weights])
    return dict(zip(wanted, results, strict=True))


def loads(model: ir.Model) -> bool:
    """Whether ONNX Runtime takes the model."""
    try:
        run_part(model, [name_of(value) for value in model.graph.outputs], None)
    except ModelError:
        return False
    return True


def is_numpy_tensor(value: ir.Value) -> bool:
    """Whether ONNX Runtime can give and take the value as an array."""
    if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.UNDEFINED:
        return False
    return value.type.dtype.numpy().isbuiltin == 1


def _weights_as_inputs(graph: ir.Graph) -> list[np.ndarray]:
    """Turn large weights into inputs, which a session reads in place instead of copying twice."""
    arrays = []
    for name, value in list(graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.size > _LARGE_WEIGHT:
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            if is_numpy_tensor(value) and not tensor.dtype.is_string():
                arrays.append(tensor.numpy())
                graph.initializers.pop(name).const_value = None
                graph.inputs.append(value)
    return arrays


def _shapes(inputs: Sequence[ir.Value], batch: int, length: int) -> list[list[int]]:
    shapes = [ir.Shape([None, None]) if value.shape is None else value.shape for value in inputs]
    leading = [shape[0] for shape in shapes if len(shape)]
    batch_symbols = {size.value for size in leading if not isinstance(size, int)} - {None}

    def chosen(axis: int, size: int | ir.SymbolicDim) -> int:
        if isinstance(size, int):
            return size
        if axis == 0 or size.value in batch_symbols:
            return batch
        # A decoder's mask covers the past and the new tokens, and is named as their sum.
        terms = [term.strip() for term in (size.value or "").split("+")]
        return sum(int(term) if term.isdigit() else length for term in terms) or length

    return [[chosen(axis, size) for axis, size in enumerate(shape)] for shape in shapes]


def _values(dtype: ir.DataType, shape: list[int], random: np.random.RandomState) -> np.ndarray:
    if dtype.is_floating_point():
        return np.asarray(random.standard_normal(shape)).astype(dtype.numpy())
    return np.full(shape, "1" if dtype.is_string() else 1, dtype.numpy())


def _is_harmless_on_noise(graph: ir.Graph) -> bool:
    """Whether random inputs are safe: no Loop that may not end, and no integer division by data."""
    varying = None
    for node in graph.all_nodes():
        if operator(node) == "Loop":
            turns = node.inputs[0] and ir.convenience.get_const_tensor(node.inputs[0])
            if node.inputs[0] is None or (turns and turns.numpy().max() > _MOST_TURNS):
                return False
        elif operator(node) in ("Div", "Mod") and (divisor := node.inputs[1]):
            varying = varying_values(graph) if varying is None else varying
            if divisor in varying and divisor.dtype and divisor.dtype.is_integer():
                return False
    return True
