"""Writing the ONNX nodes that stand for one Relax operator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor, name_of
from calib.graph.opsets import OPSET

# The length of an axis: a number, or the tensor of one element that holds it at run time.
Size: TypeAlias = int | ir.Value


class UntranslatableError(Exception):
    """Its message is a phrase to follow the operator's name. The translator adds the location."""


class Writer:
    """Each ONNX operator is a method: `write.Mul(x, 0.5)`, `write.Transpose(x, perm=[1, 0])`.

    An operand is a value, `None`, an array, a list of sizes, or a number of the type `dtype`.

    Attributes:
        prefix: What the names of new nodes and tensors start with.
        dtype: The type of the first tensor that the Relax operator reads.
        result_dtype: That of the tensor that it gives.
        trusts_declared_sizes: Whether the sizes in Relax's types are still those of the tensors.
    """

    def __init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main")
        self.names = Editor(self.graph)
        self.prefix = ""
        self.dtype = self.result_dtype = ir.DataType.FLOAT
        self.trusts_declared_sizes = True
        self._sizes: dict[str, ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.node, op_type)

    def node(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        return self.several(1, op_type, *operands, **attributes)[0]

    def several(
        self, count: int, op_type: str, *operands: Any, **attributes: Any
    ) -> tuple[ir.Value, ...]:
        """A node with `count` outputs. Attributes that are `None` are left out."""
        inputs = list(map(self._operand, operands))
        outputs = [ir.Value(name=self._name(op_type)) for _ in range(count)]
        given = {name: value for name, value in attributes.items() if value is not None}
        self.graph.append(ir.node(op_type, inputs, given, outputs=outputs, name=outputs[0].name))
        return tuple(outputs)

    def constant(self, array: Any) -> ir.Value:
        return self.names.constant(f"{self.prefix}/constant", np.asarray(array, order="C"))

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        if x.dtype == dtype:
            return x
        if x.const_value is not None:
            return self.constant(x.const_value.numpy().astype(dtype.numpy()))
        return self.Cast(x, to=int(dtype))

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        if list(order) == sorted(order):
            return x
        if x.const_value is not None:
            return self.constant(x.const_value.numpy().transpose(order))
        return self.Transpose(x, perm=list(order))

    def slice(self, x: ir.Value, axis: int, start: Size, stop: Size) -> ir.Value:
        return self.Slice(x, [start], [stop], [axis])

    def scalar(self, number: float | ir.Value, dtype: ir.DataType) -> ir.Value:
        """A number or a size, as a tensor with no axes."""
        if isinstance(number, ir.Value):
            return self.Cast(self.Squeeze(number, [0]), to=int(dtype))
        return self.constant(np.array(number, dtype.numpy()))

    def positions(self, count: Size) -> ir.Value:
        """The indices from 0 up to `count`."""
        return self.Range(np.int64(0), self.scalar(count, ir.DataType.INT64), np.int64(1))

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        if not any(isinstance(size, ir.Value) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        return self.Concat(*(s if isinstance(s, ir.Value) else [s] for s in sizes), axis=0)

    def sizes(self, x: ir.Value) -> list[Size]:
        return [self.size(x, axis) for axis in range(rank(x))]

    def size(self, x: ir.Value, axis: int) -> Size:
        axis %= rank(x)
        known = x.shape[axis] if x.shape else None
        if isinstance(known, int):
            return known
        if known is not None and known.value in self._sizes:
            return self._sizes[known.value]
        return self.Gather(self.Shape(x), [axis])

    def shape(self, sizes: Sequence[Size | None]) -> ir.Shape:
        """A shape in which each free axis has the name of the tensor that holds its length."""
        self._sizes.update((name_of(s), s) for s in sizes if isinstance(s, ir.Value))
        return ir.Shape(s.name if isinstance(s, ir.Value) else s for s in sizes)

    def _name(self, part: str) -> str:
        return self.names.name(f"{self.prefix}/{part}")

    def _operand(self, operand: Any) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, list | tuple):
            return self.vector(operand)
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(operand)
        return self.scalar(operand, self.dtype)


def rank(x: ir.Value) -> int:
    if x.shape is None:
        raise UntranslatableError("reads a tensor of unknown rank")
    return len(x.shape)


def fixed(size: Size) -> int:
    if not isinstance(size, int):
        raise UntranslatableError("needs a fixed size where it has a symbolic one")
    return size
