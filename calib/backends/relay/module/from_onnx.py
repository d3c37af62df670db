"""Taking an ONNX model and the ranges of its tensors through `relay.quantize`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relay

from calib.backends.relay.expressions import op_name
from calib.backends.relay.frontend import import_onnx
from calib.backends.relay.module import expressions
from calib.backends.relay.module.config import choose_config
from calib.backends.relay.module.expressions import call_again, name_of
from calib.backends.relay.module.passes import Annotated
from calib.calibrators import Range
from calib.errors import ModelError


def quantize_onnx(
    path: Path, shapes: Mapping[str, Any], ranges: Mapping[str, Range], target: Any
) -> tvm.IRModule:
    """The float model as an integer module. `ranges` go by the names of its ONNX tensors.

    `target` is a `tvm.target.Target`, or `None` for this machine.
    """
    module, params = import_onnx(path, shapes)
    graph = onnx.load(path, load_external_data=False).graph
    sources = {node.name: node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    marked_ranges: dict[str, Range] = {}
    markers: dict[tuple[Any, str], relay.Call] = {}

    def mark(layer: relay.Call, position: int, operand: Any) -> Any:
        if isinstance(operand, relay.Constant):
            return operand
        name, limits = _source_of(layer, position, sources, ranges)
        marked_ranges[name] = limits
        return markers.setdefault((operand, name), call_again(relay.copy(operand), [operand], name))

    def mark_operands(call: relay.Call, operands: list[Any]) -> relay.Call:
        if op_name(call) in expressions.LAYERS:
            operands = [mark(call, position, each) for position, each in enumerate(operands)]
        return call_again(call, operands)

    # Nothing but constants is folded: moving a scale into a layer would change its input's range.
    with expressions.running_passes("prepare the model", target):
        bound = relay.build_module.bind_params_by_name(module["main"], params or {})
        function = relay.transform.FoldConstant()(expressions.typed(bound))["main"]
    function = expressions.rewrite_calls(function, mark_operands)
    return Annotated(function, choose_config(target, {}), target).realize(marked_ranges)


def _source_of(
    layer: relay.Call,
    position: int,
    sources: Mapping[str, onnx.NodeProto],
    ranges: Mapping[str, Range],
) -> tuple[str, Range]:
    """The tensor that a layer reads. The importer leaves the ONNX node's name in its span."""
    span = name_of(layer) or ""
    # Some builds put "output@@" before the name of a node that makes an output of the model.
    node = sources.get(span) or sources.get(span.partition("@@")[2])
    if node is None:
        raise ModelError(
            f"Relay makes an {op_name(layer)} of the node {name_of(layer)!r}, which is no Conv, "
            'Gemm or MatMul, so its input has no range; use the route "qnn"'
        )
    name = node.input[position]
    if name not in ranges:
        raise ModelError(f"the input {name!r} of node {node.name!r} has no range")
    low, high = ranges[name]
    # Besides padding and rearranging an operand, the importer may fold a Gemm's alpha into it.
    operand = layer.args[position]
    if op_name(operand) == "multiply" and name_of(operand) == node.name:
        alpha = abs(operand.args[1].data.numpy().item())
        return f"{alpha} * {name}", (alpha * low, alpha * high)
    return name, (low, high)
