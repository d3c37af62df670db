"""Bringing any exporter's graph to the one form that the rest of calib reads."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter, version_converter
from onnxscript.rewriter.rules.common import matmul_add_to_gemm_rule

from calib.errors import ModelError
from calib.graph.canonical import name_global_pooling, simplify_gemms
from calib.graph.editing import name_of
from calib.graph.precision import widen_to_float32
from calib.graph.rules import Role, role
from calib.graph.storage import root_cause

# The first opset with LayerNormalization, and the last that every backend reads.
OPSET = 17
_LARGEST_FOLDED = 2**28  # values


def normalise(source: ir.Model) -> ir.Model:
    """A copy with one opset, folded constants and BatchNorm, and a name on everything."""
    try:
        model = source.clone()
        passes.InlinePass()(model)
        passes.RemoveInitializersFromInputsPass()(model)
        passes.NameFixPass()(model)
        _free_unknown_dimensions(model)
        names = _node_names(model.graph)
        _raise_opset(model)
        widen_to_float32(model)
        optimizer.optimize_ir(
            model,
            output_size_limit=_LARGEST_FOLDED,
            should_fold=lambda node: True,  # Weights behind a Cast or Transpose must be constant.
        )
        rewriter.rewrite(model, [matmul_add_to_gemm_rule])
        simplify_gemms(model.graph)
        name_global_pooling(model.graph)
        passes.RemoveUnusedNodesPass()(model)
        passes.NameFixPass()(model)
        _restore_node_names(model.graph, names)
        passes.ShapeInferencePass(strict_mode=False)(model)
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"the model is not valid ONNX: {root_cause(error)}") from error
    # Runtimes refuse a file stamped newer than they are, even if it uses nothing new.
    opset = onnx.helper.make_opsetid("", model.opset_imports.get("", OPSET))
    model.ir_version = onnx.helper.find_min_ir_version_for([opset])
    return model


def _free_unknown_dimensions(model: ir.Model) -> None:
    """Some exporters write -1 for a free dimension, which shape inference takes for a size."""
    for value in ir.convenience.create_value_mapping(model.graph).values():
        if value.shape is not None and any(isinstance(d, int) and d < 0 for d in value.shape):
            value.shape = ir.Shape(None if isinstance(d, int) and d < 0 else d for d in value.shape)


def _raise_opset(model: ir.Model) -> None:
    opset = model.opset_imports.setdefault("", OPSET)
    if opset < OPSET:
        model.ir_version = max(model.ir_version, 4)  # Before 4, weights had to be inputs.
        version_converter.convert_version(model, OPSET, fallback=True)
        if model.opset_imports[""] != OPSET:
            raise ModelError(f"cannot convert the model from opset {opset}; export it at {OPSET}")


def _identities(node: ir.Node) -> list[tuple[str, str | None]]:
    """What a node is known by after a rewrite: its output or, past a BatchNorm, its weights."""
    keys = [("output", node.outputs[0].name)] if node.outputs else []
    if role(node) is Role.LAYER and node.inputs[1] is not None:
        keys.insert(0, ("weights", node.inputs[1].name))
    return keys


def _node_names(graph: ir.Graph) -> dict[tuple[str, str | None], str]:
    return {key: name_of(node) for node in graph for key in _identities(node)}


def _restore_node_names(graph: ir.Graph, source: dict[tuple[str, str | None], str]) -> None:
    """Rewrites make up new node names, but users exclude nodes by the names they know."""
    known = set(source.values())
    unused = known - {node.name for node in graph}
    for node in graph:
        if node.name not in known:
            for key in _identities(node):
                if source.get(key) in unused:
                    node.name = source[key]
                    unused.remove(source[key])
                    break
