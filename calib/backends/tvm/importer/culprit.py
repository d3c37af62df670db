"""Finding the node behind a failure of TVM's passes, whose errors name none."""

import onnx_ir as ir
from tvm import relax

from calib.backends.tvm.importer.converters import captured_values
from calib.backends.tvm.importer.graph import import_graph
from calib.signature import TensorSpec


def find_culprit(model: ir.Model) -> ir.Node | None:
    """The first node that TVM cannot lower by itself, or else the first of a size that may vary."""
    for node in model.graph:
        read = dict.fromkeys(filter(None, (*node.inputs, *captured_values(node))))
        inputs = [value for value in read if value.const_value is None]
        if all(map(_is_fixed, inputs)) and not _can_be_lowered(model, node, inputs):
            return node
    return next((node for node in model.graph if not all(map(_is_fixed, node.outputs))), None)


def _is_fixed(value: ir.Value) -> bool:
    return value.dtype is not None and value.shape is not None and value.shape.is_static()


def _can_be_lowered(model: ir.Model, node: ir.Node, inputs: list[ir.Value]) -> bool:
    if node.domain or not inputs:
        return True
    specs = [
        TensorSpec(str(value.name), value.dtype.numpy(), value.shape.numpy())
        for value in inputs
        if value.dtype is not None and value.shape is not None
    ]
    try:
        alone = ir.convenience.extract(model.graph, inputs, list(node.outputs))
        module = import_graph(ir.Model(alone, ir_version=model.ir_version), specs)
        relax.transform.LegalizeOps()(module)
    except Exception:  # TVM's passes raise every kind.
        return False
    return True
