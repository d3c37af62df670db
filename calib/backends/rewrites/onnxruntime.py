"""The nodes that ONNX Runtime gets wrong or lacks, once they stand among Q/DQ pairs."""

import onnx_ir as ir

from calib.backends.rewrites.pooling import average_without_overhang
from calib.backends.rewrites.rules import apply_rules

_NEWEST_QUANTIZER_OPSET = 27  # It has no kernel for a QuantizeLinear that is stamped later.
_OWN_DOMAIN = "com.microsoft"


def avoid_misreads(model: ir.Model) -> None:
    """Change the model in place. Tensors keep their names."""
    apply_rules(model, [average_without_overhang], "ONNX Runtime")
    use_known_quantizers(model)


def use_known_quantizers(model: ir.Model) -> None:
    """Where one operator needs the newest opset, take the runtime's own Q/DQ, which has none."""
    if model.opset_imports[""] <= _NEWEST_QUANTIZER_OPSET:
        return
    model.opset_imports[_OWN_DOMAIN] = 1
    for node in model.graph.all_nodes():
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            node.domain = _OWN_DOMAIN
