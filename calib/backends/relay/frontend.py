"""From an ONNX file to a Relay module that means the same."""

import sys
import warnings
from collections.abc import Mapping
from importlib import util
from pathlib import Path
from types import ModuleType

import onnx
import onnx_ir as ir
import tvm
from tvm import relay

from calib.backends.relay.compiler import build
from calib.backends.relay.culprits import raise_for_culprit
from calib.backends.relay.expressions import calls
from calib.backends.relay.guards import disguise_guards, restore_guards
from calib.backends.relay.library import RelayError, explained
from calib.backends.relay.preparation import prepare
from calib.graph.editing import name_of

Shapes = Mapping[str, tuple[int, ...]]


def import_onnx(path: Path, shapes: Shapes) -> tvm.IRModule:
    """The typed module for these input shapes. Weights are its constants.

    The span of each call holds the name of the node that it came from.
    """
    model = prepare(path, shapes)
    messages = disguise_guards(model)
    try:
        return restore_guards(_import(model), messages)
    except RelayError:
        raise_for_culprit(path, model, _import)
        raise


def raise_for_unbuildable_node(path: Path, shapes: Shapes, target: str | None) -> None:
    """After a build has failed, raise a `BackendError` that names the node, if one is to blame."""
    model = prepare(path, shapes)
    disguise_guards(model)
    raise_for_culprit(path, model, lambda alone: build(_import(alone), {}, target))


def _import(model: ir.Model) -> tvm.IRModule:
    _supply_type_table()
    shapes = {name_of(each): tuple(each.shape or ()) for each in model.graph.inputs}
    with explained("import the model"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # ONNX's checker objects to the older spellings.
        mod, _ = relay.frontend.from_onnx(_tidy_proto(model), shapes, freeze_params=True)
        mod = relay.transform.InferType()(mod)
    if any(relay.ty.is_dynamic(call.checked_type) for call in calls(mod)):
        raise RelayError("import the model", "its shape depends on the data")
    return mod


def _tidy_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    for node in proto.graph.node:  # The importer counts inputs, whether or not they are left out.
        while node.input and not node.input[-1]:
            node.input.pop()
    # Some builds rename the call that makes an output, and fail if it has several results or none.
    for index, output in enumerate(proto.graph.output):
        name = f"calib.output.{index}"
        proto.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name], name))
        output.name = name
    return proto


def _supply_type_table() -> None:
    """The importer reads `onnx.mapping`, which onnx 1.19 removed."""
    if "onnx.mapping" in sys.modules or util.find_spec("onnx.mapping"):
        return
    mapping = sys.modules["onnx.mapping"] = ModuleType("onnx.mapping")
    vars(mapping)["TENSOR_TYPE_TO_NP_TYPE"] = {
        kind: onnx.helper.tensor_dtype_to_np_dtype(kind)
        for kind in onnx.helper.get_all_tensor_dtypes()
    }
