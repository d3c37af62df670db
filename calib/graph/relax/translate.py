"""The walk through a Relax function that writes its ONNX graph."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir
import tvm
from tvm import relax

from calib.errors import ModelError
from calib.graph.relax.convention import Convention, Nesting
from calib.graph.relax.entry import find_entry
from calib.graph.relax.lowered import as_operator
from calib.graph.relax.operators import OPERATORS
from calib.graph.relax.symbols import Symbols, data_type
from calib.graph.relax.tidy import tidy
from calib.graph.relax.writer import UntranslatableError, Writer

_IR_VERSION = 8
_LAYERS = ("Conv", "ConvTranspose", "MatMul")


def translate(source: Any) -> tuple[ir.Model, Convention]:
    """The module as ONNX, in which nodes and tensors have the names of its variables."""
    entry, write = find_entry(source), Writer()
    _refuse_quantized(entry.module)
    arguments = {}
    for parameter in entry.inputs:
        shape = [None] * parameter.ty.ndim
        name = write.names.name(parameter.name)
        arguments[parameter] = ir.val(name, data_type(parameter.ty.dtype), shape)
        write.graph.inputs.append(arguments[parameter])
    for parameter, array in entry.weights.items():
        arguments[parameter] = write.names.constant(parameter.name, array)

    result = _Scope(write, entry.module, (entry.name,), "").run(entry.function, arguments)
    write.prefix = "output"
    for value in _tensors(result, entry.name):
        if value.producer() is None or value.is_graph_output():  # An output needs its own node.
            copy = write.Identity(value)
            copy.type, copy.shape, value = value.type, value.shape, copy
        write.graph.outputs.append(value)
    model = ir.Model(write.graph, ir_version=_IR_VERSION)
    tidy(model)
    inputs = tuple(str(parameter.name) for parameter in entry.inputs)
    return model, Convention(entry.name, inputs, _nesting(result))


def _refuse_quantized(module: tvm.IRModule) -> None:
    """Refuse a quantized module, before any less helpful error can arise."""
    for name, function in module.functions_items():
        parts: list[Any] = []
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, parts.append)
        operators = (each.name for each in parts if isinstance(each, tvm.ir.Op))
        if found := next((each for each in operators if each.endswith("quantize")), None):
            raise ModelError(
                f"the Relax function {name.name_hint!r} is already quantized (it has a {found}); "
                "give the float model. To compare this module, list it among the backends"
            )


class _Closure(NamedTuple):
    """A function that is defined inside another, and can read that one's variables."""

    function: relax.Function
    scope: "_Scope"


class _Scope:
    """One call of a function. A value is a tensor, a tuple, a list of sizes or a number."""

    def __init__(
        self,
        write: Writer,
        module: tvm.IRModule,
        callers: tuple[str, ...],
        prefix: str,
        outer: "_Scope | None" = None,
    ) -> None:
        self._write, self._module, self._callers, self._prefix = write, module, callers, prefix
        self._values: dict[Any, Any] = dict(outer._values) if outer else {}
        self._symbols: Symbols = Symbols(write, outer._symbols if outer else None)

    def run(self, function: relax.Function, arguments: Mapping[relax.Var, Any]) -> Any:
        for parameter, value in arguments.items():
            self._write.prefix = self._prefix + parameter.name
            self._define(parameter, value)
        for parameter, value in arguments.items():  # One may use a size that a later one defines.
            self._symbols.annotate(parameter.ty, value)
        for block in function.body.blocks:
            for binding in block.bindings:
                self._bind(binding.var, binding.value)
        return self._value(function.body.body)

    def _define(self, variable: relax.Var, value: Any) -> None:
        self._values[variable] = value
        self._symbols.bind(variable.ty, value)
        if isinstance(variable.ty, tvm.ir.PrimType):
            self._symbols.define(variable, value)

    def _bind(self, variable: relax.Var, expression: Any) -> None:
        write, known = self._write, len(self._write.graph)
        name = write.prefix = write.names.name(self._prefix + variable.name)
        try:
            value = self._value(expression)
            if isinstance(value, ir.Value) and value.shape is None:
                self._symbols.annotate(variable.ty, value)  # A `match_cast` may give the rank.
            self._define(variable, value)
            self._symbols.annotate(variable.ty, value)
        except UntranslatableError as error:
            raise ModelError(
                f"calib cannot take the Relax function {self._callers[-1]!r}: at "
                f"{variable.name!r}, {_operator_name(expression)} {error}"
            ) from None
        if isinstance(expression, relax.Call) and self._function(expression.op) is None:
            _name_after(name, value, [write.graph[i] for i in range(known - len(write.graph), 0)])
        elif isinstance(expression, relax.TupleGetItem) and self._is_unnamed(value):
            value.name = name

    def _is_unnamed(self, value: Any) -> bool:
        """Whether this is a computed tensor that no variable of this function has named yet."""
        is_computed = isinstance(value, ir.Value) and value.producer() is not None
        return is_computed and "/" in value.name[len(self._prefix) :]

    def _value(self, expression: Any) -> Any:
        if isinstance(expression, relax.Var) and expression in self._values:
            return self._values[expression]
        if isinstance(expression.ty, tvm.ir.PrimType) and not _is_relax_call(expression):
            return self._symbols.evaluate(expression)
        match expression:
            case tvm.ir.GenericConst(value=tvm.runtime.Tensor()):
                if expression not in self._values:
                    self._values[expression] = self._write.constant(expression.value.numpy())
                return self._values[expression]
            case relax.ShapeExpr():
                return list(map(self._symbols.evaluate, expression.values))
            case relax.Tuple():
                return tuple(map(self._value, expression.fields))
            case relax.TupleGetItem():
                return self._value(expression.tuple_value)[expression.index]
            case relax.Function():
                return _Closure(expression, self)
            case relax.Call():
                return self._call(expression)
            case relax.If():
                raise UntranslatableError("is control flow, and calib needs a straight graph")
        raise UntranslatableError(f"has a {type(expression).__name__}, which is no tensor")

    def _function(self, callee: Any) -> tuple[relax.Function, "_Scope | None"] | None:
        """The Relax function that a call names, and the scope in which it was defined."""
        if isinstance(callee, tvm.ir.GlobalVar):
            function = self._module[callee]
            return (function, None) if isinstance(function, relax.Function) else None
        closure = self._values.get(callee)
        return closure if isinstance(closure, _Closure) else None

    def _call(self, call: relax.Call) -> Any:
        write, name = self._write, _operator_name(call)
        if found := self._function(call.op):
            if name in self._callers:
                raise UntranslatableError("calls itself, and calib needs a straight graph")
            function, outer = found
            arguments = dict(zip(function.params, map(self._value, call.args), strict=True))
            scope = _Scope(write, self._module, (*self._callers, name), f"{write.prefix}/", outer)
            return scope.run(function, arguments)

        result, call = call.ty, as_operator(call, self._module)
        convert = OPERATORS.get(_operator_name(call).removeprefix("relax."))
        if convert is None:
            raise UntranslatableError("is not among the operators that calib knows")
        operands = list(map(self._value, call.args))
        tensors = (x for x in operands if isinstance(x, ir.Value) and x.dtype)
        write.dtype = next((x.dtype for x in tensors if x.dtype), ir.DataType.FLOAT)
        is_typed = isinstance(result, relax.TensorType) and result.dtype
        write.result_dtype = data_type(result.dtype) if is_typed else write.dtype
        return convert(write, *operands, **_attributes(call))


def _is_relax_call(expression: Any) -> bool:
    return isinstance(expression, relax.Call) and _operator_name(expression).startswith("relax.")


def _operator_name(expression: Any) -> str:
    if not isinstance(expression, relax.Call):
        return "if" if isinstance(expression, relax.If) else "the expression"
    callee = expression.op
    if isinstance(callee, relax.ExternFunc):
        return str(callee.global_symbol)
    return str(callee.name_hint if isinstance(callee, tvm.ir.GlobalVar) else callee.name)


def _attributes(call: relax.Call) -> dict[str, Any]:
    names = () if call.attrs is None else call.attrs.__tvm_ffi_type_info__.fields
    return {field.name: _plain(getattr(call.attrs, field.name)) for field in names}


def _plain(value: Any) -> Any:
    if isinstance(value, tvm.ir.Array):
        return list(map(_plain, value))
    if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm):
        return value.value
    return str(value) if isinstance(value, str) else value


def _name_after(name: str, result: Any, nodes: list[ir.Node]) -> None:
    """Give the user's variable name to an operator's layer node, or else to its last node."""
    first = result[0] if isinstance(result, tuple) and result else result
    if isinstance(first, ir.Value) and (last := first.producer()) in nodes:
        next((node for node in nodes if node.op_type in _LAYERS), last).name = name
        if first is result:
            first.name = name


def _tensors(result: Any, function: str) -> Iterator[ir.Value]:
    if isinstance(result, ir.Value) and result.dtype:
        yield result
    elif type(result) is tuple and result:
        for field in result:
            yield from _tensors(field, function)
    else:
        raise ModelError(f"the Relax function {function!r} must return tensors, and only those")


def _nesting(result: Any) -> Nesting:
    return tuple(map(_nesting, result)) if isinstance(result, tuple) else None
