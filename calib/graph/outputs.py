"""Which tensors tell how good a model's outputs are, and how to compare them.

An index has no SQNR, and one small error can reorder or resize a list of boxes. So an output that
is selected by scores is judged by those scores.
"""

from typing import NamedTuple

import onnx_ir as ir

from calib.graph.editing import bodies, name_of, operator, read_by
from calib.graph.operators import Role, Trait, has, role
from calib.graph.recurrent import as_any_layer
from calib.graph.rules import as_layer, is_random

# Operators whose input values decide the order or the number of their results.
_PICKING = ("ArgMax", "ArgMin", "Compress", "Hardmax", "NonMaxSuppression", "NonZero", "TopK")
_STEPWISE = ("Ceil", "Floor", "Round", "Sign", "Unique")


class Witness(NamedTuple):
    """A tensor to compare with the float model's."""

    tensor: str
    logits_of: str | None = None  # The operator of the layer that gives it, if it may be logits.
    unordered: bool = False  # Its rows may come in any order and number.
    # Whether it holds a language model's logits, one per word of the vocabulary.
    of_tokens: bool = False


def witnesses(graph: ir.Graph) -> list[Witness]:
    """The tensors to judge, for every output that quantization can change and is not random."""
    changed: set[ir.Value] = set()
    picked: set[ir.Value] = set()
    random: set[ir.Value] = set()
    for node in graph:
        read = set(values_read_by(node))
        is_changed = as_any_layer(node) or (read & changed and not has(node, Trait.READS_SHAPE))
        if is_changed:
            changed.update(node.outputs)
        if read & picked or (is_changed and operator(node) in (*_PICKING, *_STEPWISE)):
            picked.update(node.outputs)
        if read & random or is_random(node):
            random.update(node.outputs)

    found: dict[str, Witness] = {}
    last = token_layers(graph)
    for output in (x for x in graph.outputs if not (last and _is_cache(x))):
        waiting, seen = [output], set()
        while waiting:
            value = waiting.pop()
            if value in seen or value not in changed or (maker := value.producer()) is None:
                continue
            seen.add(value)
            if _is_float(value) and value not in picked and value not in random:
                name, layer = name_of(value), _layer_before(value)
                kind = layer.op_type if layer else None
                found[name] = Witness(name, kind, of_tokens=layer in last)
                continue
            if as_any_layer(maker) and value not in random:
                # A detector's second stage works on what the first selected, so it has no fixed
                # scores to judge. Its rows are compared in any order.
                stage = output if _is_float(output) and output not in random else value
                found[name_of(stage)] = Witness(name_of(stage), unordered=True)
            waiting += values_read_by(maker)
    return list(found.values())


def token_layers(graph: ir.Graph) -> set[ir.Node]:
    """The layers that give a language model's logits: one for each row of its embedding table."""
    tables = [x.inputs[0] for x in graph if operator(x) == "Gather"]
    shapes = [x.const_value.shape.numpy() for x in tables if x and x.const_value is not None]
    rows = [shape[0] for shape in shapes if len(shape) == 2 and shape[1] > 1]
    found = set()
    for output in graph.outputs if rows else ():
        layer = as_layer(node) if (node := _layer_before(output)) else None
        # A table of positions may by chance be as long as some other output is wide.
        vocabularies = rows if output.name == "logits" else [max(rows)]
        if layer and not layer.spatial_axes and layer.channels in vocabularies:
            found.add(layer.node)
    return found


def _is_cache(output: ir.Value) -> bool:
    """Whether an output is a KV cache, which matters only through later logits."""
    node = output.producer()
    extends = node is not None and operator(node) in ("Attention", "Concat")
    is_fed = node is not None and any(x and x.is_graph_input() for x in node.inputs)
    return (extends and is_fed) or name_of(output).startswith("present")


def values_read_by(node: ir.Node) -> list[ir.Value]:
    """The values of its own graph that a node reads, directly or from its subgraphs."""
    inner = (each for body in bodies(node) for each in body.all_nodes())
    values = (value for each in (node, *inner) for value in read_by(each))
    return [value for value in values if value.graph is node.graph]


def _is_float(value: ir.Value) -> bool:
    """Whether the value is a float tensor, or has a type that is unknown until the model runs."""
    is_tensor = value.type is None or isinstance(value.type, ir.TensorType)
    return is_tensor and (value.dtype is None or value.dtype.is_floating_point())


def _layer_before(value: ir.Value) -> ir.Node | None:
    """The layer that the value comes from through only a bias, scaling, pooling or reshape."""
    node = value.producer()
    while node is not None and not as_layer(node):
        tensors = [each for each in node.inputs if each and each.const_value is None]
        is_affine = operator(node) in ("Add", "Div", "Mul", "Sub") and len(tensors) == 1
        passes_on = has(node, Trait.COPIES) or operator(node) == "LogSoftmax"
        if not tensors or not (is_affine or passes_on or has(node, Trait.POOLS)):
            return None
        node = tensors[0].producer()
    return node if node is not None and role(node) is Role.LAYER else None
