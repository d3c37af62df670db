"""Adding operators of our own to Relay, whose kernels are written as TIR and need no schedule."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relay, te
from tvm.relay.op import op as registry


def register_operator(
    name: str, kernel: Callable[..., list[te.Tensor]], result_type: Callable[..., Any] | None = None
) -> tvm.ir.Op:
    """An operator of one operand, with a `DictAttrs`. By default, it keeps its operand's type."""
    registry.register(name)
    operator = relay.op.get(name)
    operator.set_num_inputs(1)
    operator.add_type_rel(name if result_type else "Identity", result_type)
    operator.set_attrs_type_key("DictAttrs")
    registry.register_pattern(name, registry.OpPattern.OPAQUE)
    registry.register_compute(name, kernel)
    registry.register_schedule(name, _as_written)
    return operator


@tvm.target.generic_func
def _as_written(attributes: Any, outputs: list[te.Tensor], target: Any) -> te.Schedule:
    return te.create_schedule([output.op for output in outputs])
