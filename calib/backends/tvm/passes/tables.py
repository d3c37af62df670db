"""Rows taken from a quantized table. Only those rows are dequantized."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import constant, dtype_of, known_shape, operator_of, tensor_type
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS
from calib.backends.tvm.kernels.table import build_table
from calib.backends.tvm.kernels.words import Blocks
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.groups import call_kernel
from calib.backends.tvm.passes.stored_weights import int4_weights, int8_weights
from calib.backends.tvm.passes.tensors import Order, Tensor, row_major


@dataclass(frozen=True)
class TableGroup:
    """A `Group` whose input is the indices."""

    name: str
    inputs: tuple[relax.Expr]
    order: Order
    levels: np.ndarray
    scales: np.ndarray | Blocks
    kind: str = "table"

    def input_orders(self, inputs: Sequence[Tensor]) -> Sequence[Order]:
        return [self.order[:-1]]

    def emit(self, inputs: Sequence[Tensor], cpu: Cpu, name: str) -> relax.Expr:
        (indices,), dtype = inputs, str(dtype_of(self.inputs[0]))
        count = math.prod(indices.shape)
        kernel = build_table(self.levels, self.scales, count, dtype, FLOAT_DOTS[cpu.name])
        # TVM keeps equal constants once, and a tied layer packs its weights alike.
        arguments = [indices.store(self.order[:-1], [count]), *map(constant, kernel.constants)]
        result = tensor_type([count, self.levels.shape[1]], "float32")
        return call_kernel(indices.builder, kernel, self.kind, arguments, result, name)


def find_tables(flow: Dataflow) -> dict[relax.Var, TableGroup]:
    tables = {}
    for result, call in flow.values.items():
        if operator_of(call) != "take" or flow.is_constant(result) or known_shape(result) is None:
            continue
        table, indices = call.args
        form = (call.attrs.axis, call.attrs.mode, table.ty.ndim, dtype_of(table))
        is_indexed = dtype_of(indices) in ("int32", "int64")
        if form != (0, "clip", 2, "float32") or not is_indexed or not flow.is_constant(table):
            continue
        stored = int4_weights(flow, table, (0, 1)) or int8_weights(flow, table, (0, 1), False)
        if stored:
            tables[result] = TableGroup(result.name, (indices,), row_major(call.ty.ndim), *stored)
    return tables
