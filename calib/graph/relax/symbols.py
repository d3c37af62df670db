"""Relax's symbolic sizes, as ONNX nodes that compute them from the shapes of tensors."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax, tirx

from calib.graph.relax.writer import Size, UntranslatableError, Writer

_BINARY = {
    "Add": "Add",
    "Sub": "Sub",
    "Mul": "Mul",
    "Div": "Div",
    "FloorMod": "Mod",
    "Min": "Min",
    "Max": "Max",
    "EQ": "Equal",
    "LT": "Less",
    "LE": "LessOrEqual",
    "GT": "Greater",
    "GE": "GreaterOrEqual",
}


def data_type(dtype: Any) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(str(dtype)))


class Symbols:
    """The symbolic variables of one call of a function. Equal expressions give the same tensor."""

    def __init__(self, write: Writer, outer: "Symbols | None" = None) -> None:
        self._write = write
        self._bound: dict[Any, Size] = dict(outer._bound) if outer else {}
        self._computed: dict[tuple[Any, ...], ir.Value] = outer._computed if outer else {}

    def bind(self, declared: Any, value: Any) -> None:
        """Learn from a value the variables that first appear in its declared type."""
        if isinstance(declared, relax.TupleType):
            for field, part in zip(declared.fields, value, strict=True):
                self.bind(field, part)
        for axis, size in enumerate(dimensions(declared) or ()):
            if isinstance(size, tvm.ir.Var) and size not in self._bound:
                if not isinstance(value, ir.Value):
                    self._bound[size] = value[axis]
                    continue
                found = self._bound[size] = self._write.size(value, axis)
                if isinstance(found, ir.Value) and value.is_graph_input():
                    found.name = self._write.names.name(size.name or "size")

    def define(self, variable: Any, size: Size) -> None:
        self._bound[variable] = size

    def annotate(self, declared: Any, value: Any) -> None:
        """Give the tensors in a value what their declared type knows of them."""
        if isinstance(declared, relax.TupleType):
            for field, part in zip(declared.fields, value, strict=False):
                self.annotate(field, part)
        elif isinstance(declared, relax.TensorType) and value.const_value is None:
            if declared.dtype:
                value.dtype = data_type(declared.dtype)
            sizes = dimensions(declared) if self._write.trusts_declared_sizes else None
            if sizes is not None and (value.shape is None or value.shape.has_unknown_dim()):
                value.shape = self._write.shape(list(map(self._if_known, sizes)))
            elif value.shape is None and declared.ndim >= 0:
                value.shape = ir.Shape([None] * declared.ndim)

    def evaluate(self, expression: Any) -> Any:
        """A number if the expression is constant, and otherwise a tensor of one element."""
        kind = type(expression).__name__
        if isinstance(expression, tirx.IntImm | tirx.FloatImm):
            return expression.value
        if isinstance(expression, tvm.ir.Var) and expression in self._bound:
            return self._bound[expression]
        if kind == "Cast":
            return self._node("Cast", expression.value, to=int(data_type(expression.ty)))
        if kind in _BINARY:
            return self._node(_BINARY[kind], expression.a, expression.b)
        if kind == "FloorDiv":  # ONNX rounds a quotient towards zero.
            a, b = expression.a, expression.b
            return self._node("Div", tirx.Sub(a, tirx.FloorMod(a, b)), b)
        if kind == "Select":
            branches = expression.true_value, expression.false_value
            return self._node("Where", expression.condition, *branches)
        if kind == "Call" and expression.op.name.endswith("if_then_else"):
            return self._node("Where", *expression.args)
        raise UntranslatableError(f"needs the size {expression}, which no input's shape gives")

    def _if_known(self, expression: Any) -> Size | None:
        with suppress(UntranslatableError):
            return self.evaluate(expression)
        return None

    def _node(self, op_type: str, *expressions: Any, **attributes: int) -> ir.Value:
        operands = list(map(self.evaluate, expressions))
        key = (op_type, *operands, *attributes.values())
        if key not in self._computed:
            tensors = (
                x if isinstance(x, ir.Value) else np.array([x], str(expression.ty))
                for x, expression in zip(operands, expressions, strict=True)
            )
            self._computed[key] = self._write.node(op_type, *tensors, **attributes)
        return self._computed[key]


def dimensions(declared: Any) -> list[Any] | None:
    """The sizes in the type of a tensor or of a shape, if it has them."""
    if isinstance(declared, relax.TensorType):
        return None if declared.shape is None else dimensions(declared.shape.ty)
    if isinstance(declared, relax.ShapeType) and declared.values is not None:
        return list(declared.values)
    return None
