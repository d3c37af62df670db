"""The walk for graphs with symbolic sizes: dynamic axes, and lengths that the data decides."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax

from calib.backends.rewrites import attribute
from calib.backends.rewrites.guards import REFUSE_NAN
from calib.backends.tvm.expressions import known_shape, shape_of
from calib.backends.tvm.importer.agreement import agreed_shapes
from calib.backends.tvm.importer.arithmetic import fold_sizes, is_free
from calib.backends.tvm.importer.branches import emit_if
from calib.backends.tvm.importer.converters import captured_values
from calib.backends.tvm.importer.counting import COUNTING, as_size
from calib.backends.tvm.importer.facts import Facts, NotSymbolicError
from calib.backends.tvm.importer.free_shapes import FreeShapes
from calib.backends.tvm.importer.resize import emit_resize
from calib.backends.tvm.importer.walk import Walk, inputs_of
from calib.backends.tvm.sizes import Axis, Free, Size, Sizes, axes_in
from calib.graph.editing import input_at, operator

_WINDOWS = ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool")


class FreeWalk(Walk):
    """A walk that folds shapes symbolically, and notes them in the graph for later rewrites."""

    def __init__(self, model: ir.Model, facts: Facts, beside: tvm.IRModule | None = None) -> None:
        super().__init__(model, beside)
        self.facts, self.free = facts, FreeShapes(self.converters.bb, facts)
        self.sizes: dict[ir.Value, np.ndarray] = {}  # Arrays that hold a symbolic size.
        self.volumes: dict[Size, None] = {}
        self._counts: set[Axis] = set()  # The sizes that `COUNTING` operators gave.

    def visit(self, node: ir.Node) -> None:
        tensors = (self.computed[x] for x in inputs_of(node) if x in self.computed)
        has_shapes = None not in map(known_shape, tensors)
        if not (has_shapes and self._as_formula(node)):
            for value in inputs_of(node):
                if value in self.sizes:
                    self.computed[value] = self.expression(value)
            if operator(node) == "If":
                self._branch(node)
            else:
                if has_shapes:
                    self._agree(node)
                super().visit(node)
        for value in node.outputs:
            if self.computed.get(value) is not None and (value.uses() or value.is_graph_output()):
                self._note_shape(node, value)

    def expression(self, value: ir.Value) -> relax.Expr:
        if value in self.sizes and value not in self.computed:
            return self.free.tensor(self._known(value), _dtype(value).name)
        return super().expression(value)

    def _as_formula(self, node: ir.Node) -> bool:
        """Import a node that computes with symbolic sizes. False if it must be left to run time."""
        try:
            return self._fold(node) or self._shape(node) or self._select_top(node)
        except NotSymbolicError:
            if self.facts.has_free_axes:  # With fixed ones, the graph may get better code.
                raise
            return False

    def _select_top(self, node: ir.Node) -> bool:
        """Emit a TopK if its length, or how many it takes, is symbolic. False otherwise."""
        if operator(node) != "TopK" or not any(
            x in self.computed or x in self.sizes for x in node.inputs
        ):
            return False
        (data, count), builder = inputs_of(node), self.converters.bb
        x, axis = self.expression(data), attribute(node, "axis", -1)
        k = (
            self._known(count).item()
            if self._is_known(count)
            else as_size(builder, self.computed[count])
        )
        if not axes_in(k, shape_of(x)[axis]):
            return False
        is_falling = bool(attribute(node, "largest", 1))
        every = builder.emit(relax.op.topk(x, 0, axis, largest=is_falling, dtype="int64"))
        for index, value in enumerate(node.outputs):
            whole = builder.emit(relax.TupleGetItem(every, index))
            self.computed[value] = builder.emit(
                self.free.operators["Slice"](node, whole, [0], [k], [axis])
            )
        return True

    def _branch(self, node: ir.Node) -> None:
        outer, read = self.computed, dict.fromkeys(captured_values(node))
        captured = [x for x in read if isinstance(outer.get(x), relax.Var)]
        sizes = [
            n
            for x in captured
            for n in (*(known_shape(outer[x]) or ()), *np.ravel(self.sizes.get(x, ())))
        ]

        def import_branch(graph: ir.Graph, tensors: Sequence[relax.Var]) -> list[relax.Expr]:
            self.computed = {x: outer[x] for x in read if x in outer}
            self.computed.update(zip(captured, tensors, strict=True))
            self.visit_all(graph)
            results = list(map(self.expression, graph.outputs))
            self.computed = outer
            return results

        condition, tensors = self.expression(inputs_of(node)[0]), [outer[x] for x in captured]
        axes = axes_in(*(size for size in sizes if isinstance(size, Free)))
        results = emit_if(self.converters.bb, node, condition, tensors, axes, import_branch)
        self.computed.update(zip(node.outputs, results, strict=True))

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
            shape_of(self.computed[x]) if x in self.computed else self.arrays.get(x, x).shape
            for x in inputs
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

    def _note_shape(self, node: ir.Node, value: ir.Value) -> None:
        shape, least = known_shape(self.computed[value]), int(node.op_type in _WINDOWS)
        from_data = {axis for axis in axes_in(*shape or ()) if not self.facts.is_free(axis)}
        if node.op_type in COUNTING:
            self._counts |= from_data
        if self.facts.has_free_axes and (shape is None or from_data - self._counts):
            raise NotSymbolicError("its shape is not a formula of the inputs' sizes")
        if shape is None:
            return
        value.shape = ir.Shape(named(shape))
        if from_data:
            return
        if (volume := math.prod(shape)) not in self.volumes or least:
            self.volumes[volume] = None
            for size in shape:
                self.facts.require(size - least)

    def _is_known(self, value: ir.Value) -> bool:
        return value in self.sizes or value not in self.computed

    def _known(self, value: ir.Value) -> np.ndarray:
        return self.sizes[value] if value in self.sizes else self.array(value)


def named(shape: Sizes) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in shape]


def _dtype(value: ir.Value) -> np.dtype:
    return np.dtype(np.int64) if value.dtype is None else value.dtype.numpy()
