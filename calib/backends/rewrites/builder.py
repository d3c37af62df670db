"""Writing the nodes that take another's place."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.inference import evaluate, infer
from calib.backends.rewrites.values import UnsupportedError
from calib.graph.editing import Editor

_AXES_AS_INPUT = 18  # The opset from which every reduction takes its axes as an input.


class Builder:
    """Each operator is a method: `build.Mul(x, 0.5)`, `build.Transpose(x, perm=[1, 0])`.

    An operand is a value, `None`, an array, a list (of int64) or a Python number, which takes the
    type of the last value among the operands. Results have types and shapes, and what follows from
    constants and fixed shapes is computed at once.
    """

    def __init__(self, node: ir.Node, names: Editor, opset: int) -> None:
        assert node.graph is not None
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self._node, self._graph, self._names = node, node.graph, names

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.op, op_type)

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        return self.several(1, op_type, *operands, **attributes)[0]

    def several(
        self, count: int, op_type: str, *operands: Any, **attributes: Any
    ) -> list[ir.Value]:
        """A node with `count` outputs. Attributes that are `None` are left out."""
        node = self.unfolded(count, op_type, *operands, **attributes)
        if (arrays := evaluate(node, self.opset)) is None:
            return list(node.outputs)
        self._graph.remove(self.nodes.pop(), safe=True)
        return [self.constant(array) for array in arrays]

    def unfolded(self, count: int, op_type: str, *operands: Any, **attributes: Any) -> ir.Node:
        """Like `several`, but returns the node, and never folds it into constants."""
        types = [each.dtype for each in operands if isinstance(each, ir.Value) and each.dtype]
        inputs = [self._operand(each, types[-1] if types else None) for each in operands]
        outputs = [ir.Value(name=self.name(f"{op_type}_output")) for _ in range(count)]
        given = {name: value for name, value in attributes.items() if value is not None}
        node = ir.node(op_type, inputs, given, outputs=outputs, name=self.name(op_type))
        self._graph.insert_before(self._node, node)
        infer(node, self.opset)
        self.nodes.append(node)
        return node

    def graph(
        self, inputs: Sequence[ir.Value], write: Callable[["Builder"], Sequence[ir.Value]]
    ) -> ir.Graph:
        """A subgraph, whose nodes and outputs come from a function with a builder of its own."""
        end = ir.node("Identity", [], name=self._node.name)
        graph = ir.Graph(inputs, [], nodes=[end], name=self.name("body"))
        graph.outputs.extend(write(Builder(end, self._names, self.opset)))
        graph.remove(end)
        return graph

    def constant(self, values: Any, like: ir.Value | None = None) -> ir.Value:
        """A constant, of the same type as `like` if that is given."""
        array = np.asarray(values, like.dtype.numpy() if like and like.dtype else None)
        name = self.name("constant")
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def reduce(self, op_type: str, x: ir.Value, axes: Sequence[int], keepdims: int = 1) -> ir.Value:
        """A reduction, with its axes as an input or an attribute, as the model's opset requires."""
        if op_type == "ReduceSum" or self.opset >= _AXES_AS_INPUT:
            return self.op(op_type, x, list(axes), keepdims=keepdims)
        return self.op(op_type, x, axes=list(axes), keepdims=keepdims)

    def slice(self, x: ir.Value, axis: int, start: int, stop: int, step: int = 1) -> ir.Value:
        return self.Slice(x, [start], [stop], [axis], [step])

    def stack(self, tensors: Sequence[ir.Value], axis: int) -> ir.Value:
        slices = [self.Unsqueeze(each, [axis]) for each in tensors]
        return self.Concat(*slices, axis=axis) if slices[1:] else slices[0]

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """The length of an axis, as an int64 scalar. It is constant if the length is fixed."""
        if x.shape is not None and isinstance(fixed := x.shape[axis], int):
            return self.constant(np.int64(fixed))
        return self.Gather(self.Shape(x), np.int64(axis))

    def cast(self, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        if dtype is None:
            raise UnsupportedError("the type of its input is not known")
        return x if x.dtype == dtype else self.Cast(x, to=int(dtype))

    def name(self, part: str) -> str:
        return self._names.name(f"{self._node.name}/{part}")

    def _operand(self, operand: Any, dtype: ir.DataType | None) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, (np.ndarray, np.generic)):
            return self.constant(operand)
        if isinstance(operand, (list, tuple)):
            return self.constant(np.array(operand, np.int64))
        return self.constant(np.array(operand, (dtype or ir.DataType.FLOAT).numpy()))
