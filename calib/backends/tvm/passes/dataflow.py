"""What passes know of a dataflow block: what makes each value, who reads it, and constants."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from tvm import relax, tirx
from tvm.ir import is_prim_expr

from calib.backends.tvm.expressions import dtype_of, operator_of, shape_of
from calib.backends.tvm.passes.folding import as_array, can_fold, fold
from calib.formats import Encoding, Format

# Relax's names for the operators that `calib.graph.patterns` asks about, where it has them.
_OPERATORS = {
    "Add": "add",
    "Cast": "astype",
    "Clip": "clip",
    "DequantizeLinear": "dequantize",
    "Div": "divide",
    "Equal": "equal",
    "Erf": "erf",
    "Gelu": "nn.gelu",
    "Greater": "greater",
    "IsNaN": "isnan",
    "MatMul": "matmul",
    "Mul": "multiply",
    "Not": "logical_not",
    "QuantizeLinear": "quantize",
    "ReduceMax": "max",
    "Sigmoid": "sigmoid",
    "Softmax": "nn.softmax",
    "Swish": "nn.silu",
    "Tanh": "tanh",
    "Where": "where",
}


class Dataflow:
    """The bindings of a block, indexed. Patterns read it as a `GraphView`."""

    def __init__(self, bindings: Iterable[relax.Binding] = ()) -> None:
        self.values: dict[relax.Var, relax.Expr] = {}  # In the order of the block.
        self.readers: Counter[relax.Var] = Counter()  # A result of the block counts as read.
        self._constants: dict[relax.Var, np.ndarray | None] = {}  # Each is computed when asked for.
        for binding in bindings:
            self.define(binding.var, binding.value, isinstance(binding, relax.VarBinding))

    def define(self, variable: relax.Var, value: relax.Expr, is_plain: bool = True) -> None:
        """Note one more binding. One that is not plain, a `match_cast`, only counts as a reader."""
        self.readers.update(variables_in(value))
        self.readers[variable] += not isinstance(variable, relax.DataflowVar)
        if is_plain:
            self.values[variable] = value
            if can_fold(value) and all(map(self.is_constant, tensors_in(value))):
                self._constants[variable] = None

    def resolve(self, expr: relax.Expr) -> relax.Expr:
        """The value under its first name, if it was only renamed or passed through a tuple."""
        value = self.values.get(expr)
        if isinstance(value, relax.TupleGetItem):
            fields = self.values.get(value.tuple_value)
            value = fields[value.index] if isinstance(fields, relax.Tuple) else None
        return self.resolve(value) if isinstance(value, relax.Var) else expr

    def call(self, expr: relax.Expr, *operators: str) -> relax.Call | None:
        """The call that makes the value, if it is of one of these operators."""
        value = self.values.get(self.resolve(expr))
        return value if operator_of(value) in operators else None

    def operands(self, value: relax.Expr, operator: str) -> Sequence[relax.Expr]:
        call = self.call(value, _OPERATORS[operator]) if operator in _OPERATORS else None
        if call is None or (operator == "ReduceMax" and not _reduces_rows(call)):
            return ()
        return list(map(self.resolve, call.args))

    def has_one_reader(self, value: relax.Expr) -> bool:
        return self.readers[value] == 1

    def is_constant(self, value: relax.Expr) -> bool:
        return value in self._constants or as_array(value) is not None

    def array(self, value: relax.Expr) -> np.ndarray:
        """A constant's elements. They may be the module's own memory, so do not change them."""
        array = self._constants[value] if value in self._constants else as_array(value)
        if array is None:
            call = self.values[value]
            array = self._constants[value] = fold(call, list(map(self.array, tensors_in(call))))
        return array

    def number(self, value: relax.Expr) -> float | None:
        if isinstance(value, tirx.FloatImm | tirx.IntImm):  # A bound of a `clip`.
            return float(value.value)
        is_single = self.is_constant(value) and math.prod(shape_of(value)) == 1
        return float(self.array(value).item()) if is_single else None

    def encoding(self, call: relax.Call) -> Encoding | None:
        """The encoding of a per-tensor `quantize` or `dequantize` of float32, or else `None`."""
        integers, reals = (call, call.args[0])[:: 1 if operator_of(call) == "quantize" else -1]
        scale, zero_point = map(self.number, call.args[1:])
        dtype = str(dtype_of(integers))
        if scale is None or zero_point is None or dtype_of(reals) != "float32":
            return None
        if dtype not in ("int8", "uint8", "int16", "uint16") or not 0 < scale < np.inf:
            return None
        stored = Format(dtype, symmetric=False)
        least, most = stored.levels
        is_level = zero_point.is_integer() and least <= zero_point <= most
        return Encoding(stored, scale, int(zero_point)) if is_level else None

    def unrounded(self, value: relax.Expr, *dtypes: str) -> tuple[relax.Expr, Encoding | None]:
        """The integers and encoding behind a `dequantize` from these types; else (value, None)."""
        call = self.call(value, "dequantize")
        encoding = None if call is None else self.encoding(call)
        if call is None or encoding is None or encoding.format.dtype not in dtypes:
            return value, None
        return call.args[0], encoding


def _reduces_rows(call: relax.Call) -> bool:
    return call.attrs.keepdims and list(call.attrs.axis or ()) in ([-1], [call.ty.ndim - 1])


def tensors_in(call: relax.Call) -> list[relax.Expr]:
    return [argument for argument in call.args if isinstance(argument.ty, relax.TensorType)]


def variables_in(expr: relax.Expr) -> list[relax.Var]:
    """The variables that a binding's value reads, each as often as it does. Sizes are left out."""
    if isinstance(expr, relax.Var):
        return [] if is_prim_expr(expr) else [expr]
    if isinstance(expr, relax.Call | relax.Tuple):
        parts = [expr.op, *expr.args] if isinstance(expr, relax.Call) else expr.fields
        return [variable for part in parts for variable in variables_in(part)]
    is_compound = isinstance(expr, relax.TupleGetItem | relax.Function)
    return list(relax.analysis.free_vars(expr)) if is_compound else []
