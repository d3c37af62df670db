"""Moving a model to an opset that every backend reads."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from calib.errors import ModelError
from calib.graph.editing import Editor, constant, input_at, operator
from calib.logs import silenced

OPSET = 17  # The first with LayerNormalization, and the last that every backend reads.
OLDEST_OPSET = 13  # The first that can give each channel of a weight its own scale.
_SETTLED_OPSET = 23  # Runtimes lag behind the newest.
_SKIPPED = "calib.unconverted"  # A domain that the converter leaves alone.


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", OPSET)


def converted(source: ir.Model) -> ir.Model:
    """A copy in a widely supported opset, or the model itself. May raise a `ModelError`."""
    opset = opset_of(source)
    wanted = min(max(opset, OPSET), _SETTLED_OPSET)
    if opset == wanted:
        return source
    model = source.clone()
    if opset < 13:
        _flatten_rows(model.graph)
    if not _convert(model, wanted, _lacks_a_converter):
        raise ModelError(f"{_obstacle(source, wanted)} has no form in opset {wanted}")
    if opset < 11:
        _keep_old_resizing(model.graph)
    return model


def stamp_oldest_versions(model: ir.Model) -> None:
    """Declare the oldest opset and IR version that suffice, as runtimes refuse newer stamps."""
    stamped = opset_of(model)
    used = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    needed = [defined_in(op_type, stamped) for op_type in used]
    opset = model.opset_imports[""] = max([min(stamped, OPSET), *needed])
    opsets = [onnx.helper.make_opsetid("", opset)]
    model.ir_version = onnx.helper.find_min_ir_version_for(opsets)


def defined_in(op_type: str, opset: int) -> int:
    """The opset that gave one of ONNX's operators the meaning that it has in `opset`."""
    try:
        return onnx.defs.get_schema(op_type, opset).since_version
    except onnx.defs.SchemaError:
        return opset


def _convert(model: ir.Model, opset: int, is_skipped: Callable[[ir.Node], bool]) -> bool:
    """Convert the model, all but some nodes, and say whether that could be done."""
    from onnxscript import version_converter  # Slow to import, and a build does not need it.

    for node in model.graph.all_nodes():
        if not node.domain and is_skipped(node):
            node.domain, model.opset_imports[_SKIPPED] = _SKIPPED, 1
    with silenced(version_converter.__name__):  # It logs each handover to ONNX's own converter.
        version_converter.convert_version(model, opset, fallback=True)
    model.opset_imports.pop(_SKIPPED, None)
    for node in model.graph.all_nodes():
        node.domain = node.domain.removeprefix(_SKIPPED)
    return opset_of(model) == opset


def _obstacle(source: ir.Model, opset: int) -> str:
    """The operator at which the converter stops, which it does not always name."""
    tried = set()
    for op_type in dict.fromkeys(node.op_type for node in source.graph.all_nodes()):
        tried.add(op_type)
        if not _convert(source.clone(), opset, lambda node: node.op_type not in tried):
            return op_type
    return "one of its operators"


def _lacks_a_converter(node: ir.Node) -> bool:
    """Whether ONNX's converter would stop at this node, though its meaning has not changed."""
    sampling = node.attributes.get_string("coordinate_transformation_mode")
    return operator(node) == "MeanVarianceNormalization" or sampling == "tf_half_pixel_for_nn"


def _needs_flattening(node: ir.Node) -> bool:
    """Whether the converter mishandles this node: a Hardmax, or a Softmax that a subgraph reads."""
    if operator(node) in ("Softmax", "LogSoftmax"):
        return any(reader.graph is not node.graph for reader in node.outputs[0].consumers())
    return operator(node) == "Hardmax"


def _flatten_rows(graph: ir.Graph) -> None:
    """Flatten the inputs of such nodes to two axes, on which old and new opsets agree.

    Before opset 13, they treated all axes from `axis` on as one.
    """
    editor = Editor(graph)
    for node in list(filter(_needs_flattening, graph.all_nodes())):
        data, result = node.inputs[0], node.outputs[0]
        shape, rows, picked = (
            ir.Value(name=editor.name(f"{result.name}_{part}"))
            for part in ("shape", "rows", "picked")
        )
        axis = node.attributes.get_int("axis", 1)
        node.prepend(
            [
                ir.node("Shape", [data], outputs=[shape]),
                ir.node("Flatten", [data], {"axis": axis}, outputs=[rows]),
                ir.node(node.op_type, [rows], {"axis": 1}, outputs=[picked]),
            ]
        )
        node.op_type = "Reshape"
        node.attributes.clear()
        node.resize_inputs(2)
        node.replace_input_with(0, picked)
        node.replace_input_with(1, shape)


def _keep_old_resizing(graph: ir.Graph) -> None:
    """Keep Resize sampling as it did before opset 11, which older converters overlook."""
    for node in graph.all_nodes():
        if operator(node) == "Resize":
            scales = constant(input_at(node, 2))
            shrinks = scales is not None and bool((scales < 1).any())
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))
