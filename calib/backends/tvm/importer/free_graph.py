"""Import a graph with its dynamic axes as Relax's symbolic variables."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax

from calib.backends.axes import FreeAxes
from calib.backends.rewrites import attribute
from calib.backends.rewrites.guards import REFUSE_NAN
from calib.backends.tvm.expressions import known_shape, shape_of
from calib.backends.tvm.importer.agreement import agreed_shapes
from calib.backends.tvm.importer.arithmetic import fold_sizes, is_free
from calib.backends.tvm.importer.facts import Facts, NotSymbolicError
from calib.backends.tvm.importer.free_shapes import FreeShapes
from calib.backends.tvm.importer.graph import Walk, inputs_of
from calib.backends.tvm.importer.preparation import prepare_stepwise
from calib.backends.tvm.importer.resize import emit_resize
from calib.backends.tvm.sizes import Size, Sizes, axes_in, free_axis
from calib.graph.editing import input_at, operator

ANY_SHAPE = "any_shape"
_WINDOWS = ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool")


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
    model, nodes = prepare_stepwise(graph, {name: _named(x) for name, x in shapes.items()})
    may_be_empty = {*axes.may_be_empty, *_only_extended(model.graph)}
    facts = Facts(
        usual={axis: axes.usual[name] for name, axis in variables.items()},
        least={axis: int(name not in may_be_empty) for name, axis in variables.items()},
    )
    while True:
        known = len(facts.known)
        shapes = {name: tuple(map(facts.settled, shape)) for name, shape in shapes.items()}
        walk = _FreeWalk(model, facts)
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


class _FreeWalk(Walk):
    """A walk that folds shapes symbolically, and notes them in the graph for later rewrites."""

    def __init__(self, model: ir.Model, facts: Facts) -> None:
        super().__init__(model)
        self.facts, self.free = facts, FreeShapes(self.converters.bb, facts)
        self.sizes: dict[ir.Value, np.ndarray] = {}  # Arrays that hold a symbolic size.
        self.volumes: dict[Size, None] = {}

    def visit(self, node: ir.Node) -> None:
        if not (self._fold(node) or self._shape(node)):
            for value in inputs_of(node):
                if value in self.sizes:
                    self.computed[value] = self.expression(value)
            self._agree(node)
            super().visit(node)
        for value in node.outputs:
            if self.computed.get(value) is not None and (value.uses() or value.is_graph_output()):
                self._note_shape(value, least=int(node.op_type in _WINDOWS))

    def expression(self, value: ir.Value) -> relax.Expr:
        if value in self.sizes and value not in self.computed:
            return self.free.tensor(self._known(value), _dtype(value).name)
        return super().expression(value)

    def _fold(self, node: ir.Node) -> bool:
        name, inputs = operator(node), inputs_of(node)
        results: list[Any] | None = None
        if name in ("Shape", "Size") and (inputs[0] in self.computed or inputs[0] in self.sizes):
            x, span = inputs[0], slice(*map(node.attributes.get_int, ("start", "end")))
            shape = self.sizes[x].shape if x in self.sizes else shape_of(self.computed[x])
            results = [np.array(shape[span] if name == "Shape" else math.prod(shape), object)]
        elif not all(map(self._is_known, inputs)):
            return False
        elif node.op_type == REFUSE_NAN:
            results = None if np.isnan(array := self._known(inputs[0])).any() else [array]
        elif not node.domain and any(value in self.sizes for value in inputs):

            def evaluate(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
                return self.converters.evaluate(node, dict(zip(inputs, arrays, strict=True)))

            results = fold_sizes(node, list(map(self._known, inputs)), self.facts, evaluate)
        for value, array in zip(node.outputs, results or (), strict=False):
            self._note_array(value, array)
        return results is not None

    def _shape(self, node: ir.Node) -> bool:
        """Emit a node whose other inputs give its shape, if a size is symbolic. False otherwise."""
        name, inputs = operator(node), inputs_of(node)
        if name not in (*self.free.operators, "Range", "Resize"):
            return False
        if name == "Pad" and attribute(node, "mode", "constant") != "constant":
            return False
        has_free = any(
            x in self.sizes or (x in self.computed and axes_in(*shape_of(self.computed[x])))
            for x in inputs
        )
        if not has_free:
            return False
        if not all(map(self._is_known, inputs[name != "Range" :])):
            raise NotSymbolicError("its shape is not a formula of the inputs' sizes")
        values = (input_at(node, index) for index in range(1, max(len(node.inputs), 4)))
        given = [None if x is None else self._known(x) for x in values]
        builder, output = self.converters.bb, node.outputs[0]
        if name == "Range":
            start, stop, step = (self._known(x).item() for x in inputs)
            result = self.free.range(start, stop, step, _dtype(output).name)
        elif name == "Resize":
            result = emit_resize(builder, node, self.expression(inputs[0]), *given[1:])
        else:
            lists = [None if x is None else x.tolist() for x in given[: len(node.inputs) - 1]]
            result = self.free.operators[name](node, self.expression(inputs[0]), *lists)
        self.computed[output] = builder.emit(result, node.name or "")
        return True

    def _agree(self, node: ir.Node) -> None:
        """Give sizes that must be equal the same expression, so that Relax sees that they are."""
        inputs = inputs_of(node)
        shapes: list[Any] = [
            shape_of(self.computed[x]) if x in self.computed else x.shape for x in inputs
        ]
        if None in shapes or not any(axes_in(*shape) for shape in shapes):
            return
        wanted = agreed_shapes(node, [tuple(shape) for shape in shapes], self.facts)
        for value, shape in zip(inputs, wanted, strict=True):
            if value in self.computed:
                self.computed[value] = self.free.resized(self.computed[value], shape)

    def _note_array(self, value: ir.Value, array: np.ndarray) -> None:
        value.shape = ir.Shape(array.shape)
        if is_free(array):
            self.sizes[value] = array
        else:
            self.arrays[value] = array.astype(_dtype(value))
            value.const_value = ir.tensor(self.arrays[value])

    def _note_shape(self, value: ir.Value, least: int) -> None:
        shape = known_shape(self.computed[value])
        if shape is None or not all(map(self.facts.is_free, axes_in(*shape))):
            raise NotSymbolicError("its shape is not a formula of the inputs' sizes")
        value.shape = ir.Shape(_named(shape))
        if (volume := math.prod(shape)) not in self.volumes or least:
            self.volumes[volume] = None
            for size in shape:
                self.facts.require(size - least)

    def _is_known(self, value: ir.Value) -> bool:
        return value in self.sizes or value not in self.computed

    def _known(self, value: ir.Value) -> np.ndarray:
        return self.sizes[value] if value in self.sizes else self.array(value)


def _named(shape: Sizes) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in shape]


def _dtype(value: ir.Value) -> np.dtype:
    return np.dtype(np.int64) if value.dtype is None else value.dtype.numpy()
