"""The checks that stop a running model, as a Relay operator whose kernel can fail."""

from typing import Any

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relay, te
from tvm.relay.op import op as registry

from calib.backends.relay.expressions import node_name, op_name, rewrite
from calib.backends.rewrites.guards import DOMAIN, REFUSE_NAN
from calib.backends.rewrites.values import array_of, attribute
from calib.errors import BackendError

_REQUIRE_ZERO = "calib.require_zero"


def disguise_guards(model: ir.Model) -> dict[str, str]:
    """Make each guard a Neg, which the importer takes. Gives the message of each, by its name."""
    messages: dict[str, str] = {}
    for node in model.graph:
        if (node.domain, node.op_type) == (DOMAIN, REFUSE_NAN):
            message, flags = attribute(node, "message"), array_of(node.inputs[0])
            if flags is not None and np.isnan(flags).any():
                raise BackendError(f"Relay cannot build the model: {message}")
            node.domain, node.op_type, node.name = "", "Neg", f"calib.guard.{len(messages)}"
            node.outputs[0].name = f"{node.name}.result"
            node.attributes.clear()
            messages[node.name] = message
    return messages


def restore_guards(mod: tvm.IRModule, messages: dict[str, str]) -> tvm.IRModule:
    def rule(call: relay.Call, typed: relay.Call) -> relay.Expr | None:
        message = messages.get(node_name(typed) or "")
        if message is None or op_name(call) != "negative":
            return None
        faults = relay.sum(relay.cast(relay.isnan(call.args[0]), "int32"))
        attributes = tvm.ir.make_node("DictAttrs", message=message)
        zero = relay.Call(relay.op.get(_REQUIRE_ZERO), [relay.reshape(faults, [1])], attributes)
        # Subtracting the zero changes nothing, but makes every reader wait for the check.
        return call.args[0] - relay.cast(relay.reshape(zero, []), typed.checked_type.dtype)

    return rewrite(mod, rule) if messages else mod


def _kernel(attributes: Any, inputs: list[te.Tensor], _: Any) -> list[te.Tensor]:
    def body(sources: list[Any], results: list[Any]) -> tvm.tir.Stmt:
        message = tvm.tir.StringImm(str(attributes["message"]))
        return tvm.tir.AssertStmt(sources[0].vload(0) == 0, message, results[0].vstore(0, 0))

    return [te.extern((1,), inputs, body, dtype="int32", name="require_zero")]


def _register() -> None:
    registry.register(_REQUIRE_ZERO, "Gives its input if that is zero, and fails otherwise.")
    operator = relay.op.get(_REQUIRE_ZERO)
    operator.set_num_inputs(1)
    operator.add_type_rel("Identity")
    operator.set_attrs_type_key("DictAttrs")
    registry.register_pattern(_REQUIRE_ZERO, registry.OpPattern.OPAQUE)
    registry.register_compute(_REQUIRE_ZERO, _kernel)
    registry.register_schedule(_REQUIRE_ZERO, _schedule)


@tvm.target.generic_func
def _schedule(attributes: Any, outputs: list[te.Tensor], target: Any) -> te.Schedule:
    return te.create_schedule([output.op for output in outputs])


_register()
