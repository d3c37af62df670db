"""Bringing any exporter's graph to the one form that the rest of calib reads."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter, version_converter
from onnxscript.rewriter.rules import common as rules

from calib.errors import ModelError
from calib.graph.bias import MATMUL_AND_BIAS_TO_GEMM
from calib.graph.canonical import name_global_pooling, simplify_gemms
from calib.graph.editing import name_of
from calib.graph.external import in_memory
from calib.graph.pads import fix_sizes_behind_pads
from calib.graph.precision import widen_to_float32
from calib.graph.rules import Role, role
from calib.graph.storage import root_cause
from calib.logs import silenced

# The first opset with LayerNormalization, and the last that every backend reads.
OPSET = 17
_SETTLED_OPSET = 23  # Runtimes lag behind the newest.
_LARGEST_FOLDED = 2**28  # values
_SMALL_BYTES = 1024
# Not the optimizer's default set, which takes an epsilon of 1e-9 for zero and drops its Add.
_REWRITES = (
    rules.cast_constant_of_shape_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.max_min_rule,
    rules.min_max_rule,
    rules.successive_clip_relu_rule,
    rules.successive_relu_clip_rule,
    rules.normalize_pad_format_conv_rule,
    rules.fuse_pad_into_conv_rule,
    MATMUL_AND_BIAS_TO_GEMM,
    rules.fuse_batchnorm_into_conv_rule,
    rules.fuse_batchnorm_into_conv_transpose_rule,
    rules.fuse_batchnorm_into_gemm_rule,
)


def normalise(source: ir.Model) -> ir.Model:
    """A copy with one opset, folded constants and BatchNorm, and a name on everything."""
    try:
        model = source.clone()
        passes.InlinePass()(model)
        passes.RemoveInitializersFromInputsPass()(model)
        passes.NameFixPass()(model)
        _load_small_weights(model)
        _free_unknown_dimensions(model)
        names = _node_names(model.graph)
        _convert_opset(model)
        widen_to_float32(model)
        _simplify(model)
        simplify_gemms(model.graph)
        name_global_pooling(model.graph)
        passes.RemoveUnusedNodesPass()(model)
        passes.NameFixPass()(model)
        _restore_node_names(model.graph, names)
        passes.ShapeInferencePass(strict_mode=False)(model)
        _stamp_oldest_versions(model)
    except (RuntimeError, ValueError, onnx.defs.SchemaError) as error:
        raise ModelError(f"the model is not valid ONNX: {root_cause(error)}") from error
    return model


def _simplify(model: ir.Model) -> None:
    for _ in range(2):  # Each of folding and rewriting opens the way for the other.
        _fold(model)
        while fix_sizes_behind_pads(model.graph):  # Each Pad that folds gives the next its size.
            _fold(model)
        rewriter.rewrite(model, _REWRITES)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.IdentityEliminationPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.OutputFixPass()(model)


def _fold(model: ir.Model) -> None:
    optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        output_size_limit=_LARGEST_FOLDED,
        should_fold=lambda node: True,  # Weights behind a Cast or Transpose must be constant.
    )
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def _stamp_oldest_versions(model: ir.Model) -> None:
    """Runtimes refuse a file stamped newer than they are, even if it uses nothing new."""
    stamped = model.opset_imports.get("", OPSET)
    used = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    needed = [
        onnx.defs.get_schema(op, stamped).since_version if onnx.defs.has(op) else stamped
        for op in used
    ]
    opset = model.opset_imports[""] = max([OPSET, *needed])
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def _load_small_weights(model: ir.Model) -> None:
    """Shape inference and opset conversion read shapes and axes, but not from external data."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if isinstance(tensor, ir.ExternalTensor) and tensor.nbytes <= _SMALL_BYTES:
                value.const_value = in_memory(tensor)


def _free_unknown_dimensions(model: ir.Model) -> None:
    """Some exporters write -1 for a free dimension, which shape inference takes for a size."""
    for value in ir.convenience.create_value_mapping(model.graph).values():
        if value.shape is not None and any(isinstance(d, int) and d < 0 for d in value.shape):
            value.shape = ir.Shape(None if isinstance(d, int) and d < 0 else d for d in value.shape)


def _convert_opset(model: ir.Model) -> None:
    opset = model.opset_imports.setdefault("", OPSET)
    if opset < OPSET:
        model.ir_version = max(model.ir_version, 4)  # Before 4, weights had to be inputs.
        _convert_version(model, OPSET)
        if model.opset_imports[""] != OPSET:
            raise ModelError(f"cannot convert the model from opset {opset}; export it at {OPSET}")
    elif opset > _SETTLED_OPSET:
        # Where an operator has no older form, this leaves the model as it is.
        _convert_version(model, _SETTLED_OPSET)


def _convert_version(model: ir.Model, opset: int) -> None:
    """The converter would log a warning each time it hands over to ONNX's own."""
    with silenced(version_converter.__name__):
        version_converter.convert_version(model, opset, fallback=True)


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
