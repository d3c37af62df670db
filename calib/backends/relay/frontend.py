"""From an ONNX file to a Relay module that means the same."""

import sys
import warnings
from collections.abc import Mapping
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx
import onnx_ir as ir

from calib.backends.relay.library import explained
from calib.backends.relay.misreads import avoid_misreads
from calib.errors import BackendError
from calib.graph.storage import read_onnx


def import_onnx(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Any, dict[str, Any]]:
    """The typed `(mod, params)` for these input shapes. Weights are constants of the module.

    The span of each call holds the name of the node that it came from.
    """
    from tvm import relay

    model = ir.external_data.load_to_model(read_onnx(path))
    avoid_misreads(model)
    _supply_type_table()
    static = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
    with explained("import the model"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # ONNX's checker objects to the older spellings.
        mod, params = relay.frontend.from_onnx(ir.to_proto(model), static, freeze_params=True)
        _refuse_control_flow(model, mod)
        return relay.transform.InferType()(mod), params


def _refuse_control_flow(model: ir.Model, mod: Any) -> None:
    """The graph executor cannot branch. A branch on a shape is gone by now, and does no harm."""
    from tvm import relay

    nodes = [node for node in model.graph if node.op_type in ("If", "Loop", "Scan")]
    expressions: list[Any] = []
    if nodes:
        relay.analysis.post_order_visit(mod["main"], expressions.append)
    if any(isinstance(each, relay.If) for each in expressions):
        named = ", ".join(f"{node.op_type} node {node.name!r}" for node in nodes[:3])
        raise BackendError(f"Relay cannot build control flow, and the model has the {named}")


def _supply_type_table() -> None:
    """The importer reads `onnx.mapping`, which onnx 1.19 removed."""
    if "onnx.mapping" in sys.modules or util.find_spec("onnx.mapping"):
        return
    mapping = sys.modules["onnx.mapping"] = ModuleType("onnx.mapping")
    vars(mapping)["TENSOR_TYPE_TO_NP_TYPE"] = {
        kind: onnx.helper.tensor_dtype_to_np_dtype(kind)
        for kind in onnx.helper.get_all_tensor_dtypes()
    }
