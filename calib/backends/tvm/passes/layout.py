"""The pass that decides which tensors are put in memory, and with their axes in what order."""

import math
from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import relax

from calib.backends.tvm.expressions import (
    constant,
    known_shape,
    operator_of,
    permutation,
    shape_of,
    with_arguments,
)
from calib.backends.tvm.passes.blocks import rebind, rewrite_blocks
from calib.backends.tvm.passes.dataflow import Dataflow, variables_in
from calib.backends.tvm.passes.folding import RESHAPES
from calib.backends.tvm.passes.fusion import GroupCall
from calib.backends.tvm.passes.groups import call_outlined, outline
from calib.backends.tvm.passes.loops import is_formula
from calib.backends.tvm.passes.regrouping import reshaped
from calib.backends.tvm.passes.tensors import STORE, Order, Tensor, row_major
from calib.backends.tvm.sizes import usual

# These read each element once, unless they broadcast, so their inputs can be fused in.
_READ_ONCE = frozenset(
    """abs add astype bitwise_and bitwise_not bitwise_or bitwise_xor ceil clip concat cos dequantize
    divide equal erf exp floor greater greater_equal isnan less less_equal log logical_and
    logical_not logical_or max maximum min minimum mirror_pad multiply negative not_equal pad power
    quantize replicate_pad round rsqrt sigmoid sign sin sqrt square subtract tanh where nn.gelu
    nn.gelu_tanh nn.leakyrelu nn.pad nn.prelu nn.relu nn.selu nn.silu nn.softplus""".split()  # noqa: SIM905
)
# These are vectorised along the last axis of their inputs, which must be contiguous.
_PRODUCTS = ("einsum", "matmul", "nn.conv")


@tvm.transform.module_pass(opt_level=0)
class PlanLayout:
    """Give each group's function the layouts of its kernel, and keep them from one to the next.

    Each tensor that is to be put in memory gets a call of `store`, which transposes as it copies.
    """

    def transform_module(self, module: tvm.IRModule, context: object) -> tvm.IRModule:
        return rewrite_blocks(module, lambda *block: _Planner(module, *block).plan())


class _Planner:
    def __init__(
        self, module: tvm.IRModule, builder: relax.BlockBuilder, block: relax.DataflowBlock
    ) -> None:
        self.module, self.builder, self.bindings = module, builder, list(block.bindings)
        self.flow = Dataflow(self.bindings)
        self.tensors: dict[relax.Expr, Tensor] = {}
        self.unbound: set[relax.Var] = set()  # Variables that so far exist only in `tensors`.
        in_place = [x for x in self.flow.values.values() if operator_of(x) == "call_tir_inplace"]
        self.changed = {x for call in in_place for x in variables_in(call)}

    def plan(self) -> None:
        for binding in self.bindings:
            is_plain = isinstance(binding, relax.VarBinding)
            if not (is_plain and self._visit(binding.var, binding.value)):
                self._bind(variables_in(binding.value))
                self.builder.emit_normalized(binding)
        self._bind([x.var for x in self.bindings if not isinstance(x.var, relax.DataflowVar)])

    def _bind(self, variables: Sequence[relax.Var]) -> None:
        """Give these their values, row-major, for readers that know nothing of layouts."""
        for variable in variables:
            if variable in self.unbound:
                self.unbound.remove(variable)
                tensor = self._tensor(variable)
                rebind(self.builder, variable, tensor.store(row_major(tensor.rank)))

    def _visit(self, variable: relax.Var, value: relax.Expr) -> bool:
        """Plan one binding, or return False if it must stay as it is."""
        if self.flow.is_constant(variable):
            # A constant is folded when it is read, unless it is changed in place, which would last
            # into the next run.
            is_taken = variable not in self.changed
        else:
            tensor = None if known_shape(variable) is None else self._result(value)
            is_taken = tensor is not None
            if tensor is not None and operator_of(value) == "concat" and self._is_result(variable):
                # So a KV cache is copied once.
                tensor = replace(tensor, order=row_major(tensor.rank))
            if tensor is not None:
                self.tensors[variable] = tensor
        if is_taken:
            self.unbound.add(variable)
        return is_taken

    def _is_result(self, variable: relax.Var) -> bool:
        tuples = (x for x in self.flow.values.values() if isinstance(x, relax.Tuple))
        is_in_tuple = any(variable.same_as(field) for each in tuples for field in each.fields)
        return is_in_tuple or not isinstance(variable, relax.DataflowVar)

    def _result(self, value: relax.Expr) -> Tensor | None:
        builder, name = self.builder, _name(value)
        if call := GroupCall.read(self.module, value):
            return self._group(call)
        if known_shape(value) is None or not self._fuses(value):
            return None
        if operator_of(value) == "permute_dims":
            return self._shared(value.args[0]).transposed(permutation(value))
        if operator_of(value) in RESHAPES:
            return reshaped(self._shared(value.args[0]), shape_of(value))
        if operator_of(value) == "dequantize" and all(map(self.flow.is_constant, value.args[1:])):
            parameters = [self._tensor(x).values() for x in value.args[1:]]
            restoring = with_arguments(value, [value.args[0], *parameters])
            return replace(self._shared(value.args[0]), restoring=restoring)
        if name == STORE:  # The module has been through this pass before.
            return Tensor.stored(builder, builder.emit(self._reading(value)))
        inputs = [] if self._reads_rows(value) else self._inputs(value)
        order = _inherited_order(inputs, value.ty.ndim)
        return Tensor.computed(builder, self._reading(value), order)

    def _group(self, call: GroupCall) -> Tensor:
        group, inputs = call.group, call.inputs(self._tensor)
        orders = dict(zip(group.inputs, group.input_orders(inputs), strict=True))
        tensors = dict(zip(group.inputs, inputs, strict=True))
        arguments = [tensors[x].store(order) for x, order in orders.items()]
        function = outline(call.flow, call.result, orders, group.order, call.name)
        data = self.builder.emit(call_outlined(self.builder, function, arguments))
        return Tensor.stored(self.builder, data, group.order).transposed(call.result_axes)

    def _fuses(self, value: relax.Expr) -> bool:
        """Whether it is a call on known shapes that will become a formula for each element."""
        operator = operator_of(value)
        if operator is None or None in map(known_shape, variables_in(value)):
            return False
        if operator == "call_tir":
            return len(value.args) == 2 and is_formula(self.module[value.args[0]])
        return value.op.get_attr("FLegalize") is not None

    def _reading(self, call: relax.Call) -> relax.Call:
        """The call, on its inputs as they lie in memory or as formulas."""
        name = _name(call)
        largest = max((_volume(x) for x in self._inputs(call)), default=0)

        def read(x: relax.Expr) -> relax.Expr:
            if isinstance(x, relax.Tuple):
                return relax.Tuple(list(map(read, x.fields)))
            if not isinstance(x, relax.Var) or tvm.ir.is_prim_expr(x):
                return x
            tensor = self._shared(x)
            if self._reads_rows(call):
                return tensor.store(row_major(tensor.rank))
            is_broadcast = name != "concat" and _volume(tensor) < largest
            if is_broadcast or not (name in _READ_ONCE or name == STORE):
                tensor.settle()
            return tensor.values()

        return with_arguments(call, list(map(read, call.args)))

    def _reads_rows(self, call: relax.Call) -> bool:
        """Whether its inputs must be row-major. Transposing is cheaper before a last Resize."""
        if _name(call) == "resample":
            return any(self._is_result(x) for x, y in self.flow.values.items() if y.same_as(call))
        return _name(call).startswith(_PRODUCTS)

    def _inputs(self, call: relax.Call) -> list[Tensor]:
        return [self._tensor(x) for x in variables_in(call) if not self.flow.is_constant(x)]

    def _tensor(self, x: relax.Expr) -> Tensor:
        if x not in self.tensors:
            is_folded = isinstance(x, relax.Var) and self.flow.is_constant(x)
            data = constant(self.flow.array(x)) if is_folded else x
            self.tensors[x] = Tensor.stored(self.builder, data)
        return self.tensors[x]

    def _shared(self, x: relax.Expr) -> Tensor:
        """The tensor, computed once if others read it too."""
        tensor = self._tensor(x)
        if self.flow.readers[x] > 1:
            tensor.settle()
        return tensor


def _name(call: relax.Expr) -> str:
    """The operator's name, or the PrimFunc's without its number. It guides speed, not results."""
    operator = str(operator_of(call))
    return call.args[0].name_hint.rstrip("0123456789") if operator == "call_tir" else operator


def _volume(tensor: Tensor) -> int:
    """The tensor's size, with dynamic axes counted as at least 2, since they may broadcast."""
    return math.prod(
        size if isinstance(size, int) else max(usual(size), 2) for size in tensor.shape
    )


def _inherited_order(tensors: Sequence[Tensor], rank: int) -> Order:
    """The layout of the largest input; among equals, one that is already transposed."""
    plain = row_major(rank)
    peers = [tensor for tensor in tensors if tensor.rank == rank]
    leader = max(peers, key=lambda t: (_volume(t), t.order != plain), default=None)
    return plain if leader is None else leader.order
