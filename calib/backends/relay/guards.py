"""The checks that stop a running model, as a Relay operator whose kernel can fail."""

from typing import Any

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relay, te

from calib.backends.relay.expressions import node_name, op_name, rewrite
from calib.backends.relay.operators import register_operator
from calib.backends.rewrites.guards import DOMAIN, REFUSE_NAN
from calib.backends.rewrites.values import array_of, attribute
from calib.errors import BackendError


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
        zero = relay.Call(_REQUIRE_ZERO, [relay.reshape(faults, [1])], attributes)
        # Subtracting the zero changes nothing, but makes every reader wait for the check.
        return call.args[0] - relay.cast(relay.reshape(zero, []), typed.checked_type.dtype)

    return rewrite(mod, rule) if messages else mod


def _kernel(attributes: Any, inputs: list[te.Tensor], _: Any) -> list[te.Tensor]:
    """Give the input if it is zero, and fail otherwise."""

    def body(sources: list[Any], results: list[Any]) -> tvm.tir.Stmt:
        message = tvm.tir.StringImm(str(attributes["message"]))
        return tvm.tir.AssertStmt(sources[0].vload(0) == 0, message, results[0].vstore(0, 0))

    return [te.extern((1,), inputs, body, dtype="int32", name="require_zero")]


_REQUIRE_ZERO = register_operator("calib.require_zero", _kernel)
