"""Taking an ONNX model and the ranges of its tensors through `relay.quantize`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relay

from calib.backends.relay.culprits import source_of
from calib.backends.relay.expressions import node_name, op_name
from calib.backends.relay.frontend import import_onnx
from calib.backends.relay.module import expressions
from calib.backends.relay.module.config import choose_config
from calib.backends.relay.module.expressions import call_again, name_of
from calib.backends.relay.module.passes import Annotated
from calib.calibrators import Range
from calib.errors import ModelError

_LAYERS = ("Conv", "Gemm", "MatMul")


def quantize_onnx(
    path: Path,
    shapes: Mapping[str, Any],
    ranges: Mapping[str, Range],
    target: Any,
    kept_float: Collection[str] = (),
) -> tvm.IRModule:
    """The float model as an integer module. `ranges` go by the names of its ONNX tensors.

    `target` is a `tvm.target.Target`, or `None` for this machine. The nodes in `kept_float` stay
    float, as do the products that stand in for other operators, whose inputs have no range.
    """
    module = import_onnx(path, shapes)
    nodes = {node.name: node for node in onnx.load(path, load_external_data=False).graph.node}
    marked_ranges: dict[str, Range] = {}
    markers: dict[tuple[Any, str], relay.Call] = {}
    float_layers: set[str | None] = set()

    def mark(layer: relay.Call, position: int, operand: Any, node: onnx.NodeProto) -> Any:
        if isinstance(operand, relay.Constant):
            return operand
        name, limits = _tensor_read(layer, position, node, ranges)
        marked_ranges[name] = limits
        return markers.setdefault((operand, name), call_again(relay.copy(operand), [operand], name))

    def mark_operands(call: relay.Call, operands: list[Any]) -> relay.Call:
        if op_name(call) in expressions.LAYERS:
            node = nodes.get(source_of(node_name(call) or "", nodes))
            if node is None or node.op_type not in _LAYERS or node.name in kept_float:
                float_layers.add(name_of(call))
            else:
                operands = [mark(call, place, each, node) for place, each in enumerate(operands)]
        return call_again(call, operands)

    # Nothing but constants is folded: moving a scale into a layer would change its input's range.
    with expressions.running_passes("prepare the model", target):
        function = relay.transform.FoldConstant()(module)["main"]
    function = expressions.rewrite_calls(function, mark_operands)
    annotated = Annotated(function, choose_config(target, {}), target, float_layers)
    return annotated.realize(marked_ranges)


def _tensor_read(
    layer: relay.Call, position: int, node: onnx.NodeProto, ranges: Mapping[str, Range]
) -> tuple[str, Range]:
    """The name and range of an operand of the layer that the importer made of this node."""
    name = node.input[position]
    if name not in ranges:
        raise ModelError(f"the input {name!r} of node {node.name!r} has no range")
    low, high = ranges[name]
    # Besides padding and rearranging an operand, the importer may fold a Gemm's alpha into it.
    operand = layer.args[position]
    if op_name(operand) == "multiply" and node_name(operand) == node.name:
        alpha = abs(operand.args[1].data.numpy().item())
        return f"{alpha} * {name}", (alpha * low, alpha * high)
    return name, (low, high)
