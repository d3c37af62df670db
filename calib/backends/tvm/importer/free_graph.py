"""Import a graph with its dynamic axes as Relax's symbolic variables."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
import tvm

from calib.backends.axes import FreeAxes
from calib.backends.rewrites.guards import REFUSE_NAN
from calib.backends.tvm.importer.facts import Facts
from calib.backends.tvm.importer.free_walk import FreeWalk, named
from calib.backends.tvm.importer.preparation import prepare_stepwise
from calib.backends.tvm.sizes import Size, Sizes, axes_in, free_axis

ANY_SHAPE = "any_shape"


class Accepted(NamedTuple):
    """The input shapes that a function takes."""

    shapes: Sequence[Sizes]
    zero: Sequence[Size] = ()
    not_negative: Sequence[Size] = ()
    volumes: Sequence[Size] = ()  # How many elements its tensors have.


def import_free(
    graph: Path, axes: FreeAxes, free: Collection[str]
) -> tuple[tvm.IRModule, Accepted]:
    """Import the graph as a function `ANY_SHAPE`, with the `free` axes symbolic."""
    lengths = {name: free_axis(name, axes.usual[name] if axes.has_usual else None) for name in free}
    variables = {name: axes_in(size)[0] for name, size in lengths.items()}
    shapes = dict(zip((spec.name for spec in axes.inputs), axes.shapes(lengths), strict=True))
    model, nodes = prepare_stepwise(graph, {name: named(x) for name, x in shapes.items()})
    may_be_empty = {*axes.may_be_empty, *_only_extended(model.graph)}
    facts = Facts(
        usual={axis: axes.usual[name] for name, axis in variables.items()},
        least={axis: int(name not in may_be_empty) for name, axis in variables.items()},
    )
    while True:
        known = len(facts.known)
        shapes = {name: tuple(map(facts.settled, shape)) for name, shape in shapes.items()}
        walk = FreeWalk(model, facts)
        module = walk.write(ANY_SHAPE, axes.inputs, shapes, nodes)
        if len(facts.known) == known:
            return module, Accepted([*shapes.values()], *facts.conditions(), [*walk.volumes])
        nodes = iter(model.graph)  # Some sizes turned out equal, so import again, more simply.


def _only_extended(graph: ir.Graph) -> set[str]:
    """The input axes that are only ever concatenated along, as a KV cache's is."""
    verdicts: dict[str, bool] = {}
    for x in graph.inputs:
        checks = [node.outputs[0] for node, _ in x.uses() if node.op_type == REFUSE_NAN]
        readers = [node for node, _ in (*checks, x)[0].uses() if node.op_type != "Shape"]
        for axis, size in enumerate(shape := x.shape or ()):
            is_joined = all(
                node.op_type == "Concat" and node.attributes.get_int("axis", 0) % len(shape) == axis
                for node in readers
            )
            verdicts[str(size)] = verdicts.get(str(size), True) and is_joined and axis > 0
    return {name for name, verdict in verdicts.items() if verdict}
