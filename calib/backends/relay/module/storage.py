"""A module as files that another process can build: the graph as JSON, its weights beside it."""

from pathlib import Path
from typing import Any

import tvm
from tvm import relay

from calib.backends.relay.module import expressions
from calib.files import data_file
from calib.interface.base import Program


def write_module(module: tvm.IRModule, path: Path) -> None:
    """Write the graph as JSON, and the weights apart, since as text they are a third larger."""
    variables: dict[relay.Constant, relay.Var] = {}

    def lift(operand: Any) -> Any:
        if not isinstance(operand, relay.Constant) or not operand.data.shape:
            return operand
        name, data = f"constant#{len(variables)}", operand.data
        return variables.setdefault(operand, relay.var(name, shape=data.shape, dtype=data.dtype))

    def lift_operands(call: relay.Call, operands: list[Any]) -> relay.Call:
        return expressions.call_again(call, list(map(lift, operands)))

    main = expressions.rewrite_calls(module["main"], lift_operands)
    main = relay.Function([*main.params, *variables.values()], main.body)
    params = {variable.name_hint: constant.data for constant, variable in variables.items()}
    path.write_text(tvm.ir.save_json(main), encoding="utf-8")
    data_file(path).write_bytes(relay.save_param_dict(params))


def load_program(program: Program, target: Any) -> tuple[tvm.IRModule, dict[str, Any]]:
    """The `(mod, params)` in a program's `.relay` file."""
    main = tvm.ir.load_json(program.graph.read_text(encoding="utf-8"))
    params = relay.load_param_dict(data_file(program.graph).read_bytes())
    with expressions.running_passes("read the module", target):
        return expressions.typed(main), {str(name): data for name, data in params.items()}
